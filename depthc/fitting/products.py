"""Where fitting computes, and the fastest way to multiply there."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from depthc.training.loop import bf16_is_faster

_LEAST_WEIGHTS = 1 << 16  # Below this, making a kernel for each new shape costs more than it saves.


def fitting_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def fast_products(width: int, roughly: bool = False) -> AbstractContextManager[Any]:
    """For a model of that width, without gradients. `roughly` allows bf16."""
    device = fitting_device()
    if roughly and bf16_is_faster(device, width):
        return torch.autocast(device.type, torch.bfloat16)
    return OneDnnProducts() if width * width >= _LEAST_WEIGHTS else nullcontext()


class OneDnnProducts(TorchFunctionMode):
    """Sends float32 linear layers to oneDNN. torch's default, MKL, takes twice as long on AMD."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.linear.default and _suits(*args[:2]):
            x, weight, bias = (*args, None)[:3]
            return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return func(*args, **kwargs or {})


def _suits(x: torch.Tensor, weight: torch.Tensor) -> bool:
    is_x86 = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return is_x86 and x.is_cpu and weight.numel() >= _LEAST_WEIGHTS and weight.is_contiguous()
