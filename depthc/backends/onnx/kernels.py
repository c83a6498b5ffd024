"""ONNX Runtime's fused kernels, as functions that the ONNX exporter can trace."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

OPSET = 23  # The first with Attention, which is ONNX Runtime's fastest on a CPU.
IR_VERSION = 11
CONTRIB = "com.microsoft"


def onnx_op(
    name: str,
    inputs: Sequence[Tensor | None],
    shape: Sequence[Any],
    dtype: torch.dtype = torch.float32,
    **attributes: Any,
) -> Tensor:
    version = 1 if name.startswith(CONTRIB) else OPSET
    return torch.onnx.ops.symbolic(
        name, inputs, attributes, dtype=dtype, shape=tuple(shape), version=version
    )


def bias_gelu(x: Tensor, bias: Tensor, approximate: str) -> Tensor:
    kernel = "FastGelu" if approximate == "tanh" else "BiasGelu"
    return onnx_op(f"{CONTRIB}::{kernel}", [x, bias], x.shape)


def add_norm(
    x: Tensor, skip: Tensor, weight: Tensor, shift: Tensor | None, bias: Tensor, epsilon: float
) -> Tensor:
    inputs = [x, skip, weight, shift, bias]
    return onnx_op(f"{CONTRIB}::SkipLayerNormalization", inputs, x.shape, epsilon=epsilon)


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **attributes: Any
) -> Tensor:
    """Takes [rows, heads, tokens, size], or [rows, tokens, heads * size] with the head counts."""
    width = value.shape[-1]
    if query.ndim == 3:
        width = width // attributes["kv_num_heads"] * attributes["q_num_heads"]
    inputs = [query, key, value]
    if mask is not None:  # The kernel broadcasts a mask over rows and heads only.
        inputs.append(mask.expand(*mask.shape[:-2], query.shape[-2], key.shape[-2]))
    return onnx_op("Attention", inputs, [*query.shape[:-1], width], **attributes)
