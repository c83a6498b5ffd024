"""Gives any model one calling convention: a tuple of tensors in, a tuple of tensors out."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from depthc.errors import CaptureError


class FlatCall(nn.Module):
    def __init__(
        self,
        model: nn.Module,
        example: Mapping[str, Tensor],
        options: Mapping[str, Any],
        finish: nn.Module | None,
    ) -> None:
        super().__init__()
        self.model = model
        self.options = options
        self.finish = finish
        self.names = list(example)
        parameters = inspect.signature(model.forward).parameters
        self.positional = list(itertools.takewhile(example.__contains__, parameters))
        tokens = next(iter(example.values())).shape[:2]
        self.per_token = [
            name
            for name, tensor in example.items()
            if tensor.ndim == 2 and tensor.shape == tokens and "decoder" not in name
            if "mask" in name or name in ("token_type_ids", "position_ids")
        ]

    def call(self, inputs: Mapping[str, Tensor]) -> tuple[str, dict[str, Tensor]]:
        kind, outputs = named_outputs(self.model(**inputs, **self.options))
        return kind, outputs if self.finish is None else self.finish(outputs, inputs)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = dict(zip(self.names, tensors, strict=True))
        first = tensors[0]
        # Export gives each input its own symbols unless it is told that they are equal.
        for name, tensor in inputs.items():
            torch._check(tensor.shape[0] == first.shape[0])
            if name in self.per_token:
                torch._check(tensor.shape[1] == first.shape[1])
            for axis in (-2, -1) if name == "pixel_mask" else ():
                torch._check(tensor.shape[axis] == first.shape[axis])
        return tuple(self.call(inputs)[1].values())


def named_outputs(returned: Any) -> tuple[str, dict[str, Tensor]]:
    """The kind of container that a model returned, and its tensors under their output names."""
    if isinstance(returned, Mapping):
        kind, outputs = "mapping", dict(returned)
    elif hasattr(returned, "_asdict"):
        kind, outputs = "mapping", returned._asdict()
    elif isinstance(returned, tuple | list):
        kind, outputs = "tuple", {f"output_{i}": item for i, item in enumerate(returned)}
    else:
        kind, outputs = "tensor", {"output": returned}
    outputs = {name: item for name, item in outputs.items() if item is not None}
    for name, item in outputs.items():
        if not isinstance(item, Tensor):
            raise CaptureError(
                f"The model's output {name!r} is a {type(item).__name__}; expected a tensor, "
                "or a flat tuple or dict of tensors."
            )
    return kind, outputs
