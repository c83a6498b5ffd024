"""One ATen call on its way to ONNX, with the conversions that most translations need."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import from_torch_dtype
from torch import fx

from depthc.backends.onnx.scope import Scope
from depthc.compiler.graphs import arguments, dims, is_tensor, value


class Call:
    """A symbolic size is held as an int64 of shape [1], ready to be joined into a shape."""

    def __init__(self, scope: Scope, node: fx.Node, values: Mapping[fx.Node, Any]) -> None:
        self.op = scope.op
        self.ops = scope.ops
        self.node = node
        self.given = arguments(node)
        self._values = values

    def __getitem__(self, name: str) -> Any:
        """An argument, with ONNX values or constant tensors in place of nodes."""
        return fx.map_arg(self.given[name], self._values.__getitem__)

    @property
    def dtype(self) -> torch.dtype:
        return value(self.node).dtype

    @property
    def input_dims(self) -> tuple[Any, ...]:
        return dims(self.given["self"])

    def axis(self, name: str = "dim") -> int:
        return self.given[name] % max(1, len(self.input_dims))

    def cast(self, item: Any, dtype: torch.dtype | None = None) -> Any:
        """A tensor, a size or a number as an operand of that type; by default, the result's."""
        dtype = dtype or self.dtype
        if not isinstance(item, fx.Node):
            return torch.tensor(item, dtype=dtype).numpy()
        operand = self._values[item]
        if not is_tensor(item):
            operand = self.op("Squeeze", operand)
        elif value(item).dtype == dtype:
            return operand
        return self.op("Cast", operand, to=from_torch_dtype(dtype))

    def operands(self, *names: str, dtype: torch.dtype | None = None) -> list[Any]:
        return [self.cast(self.given[name], dtype) for name in names]

    def shape(self, sizes: Sequence[int | ir.Value]) -> Any:
        if all(isinstance(size, int) for size in sizes):
            return np.array(sizes, np.int64)
        return self.op("Concat", *([s] if isinstance(s, int) else s for s in sizes), axis=0)

    def sizes(self, start: int, end: int) -> ir.Value:
        return self.op("Shape", self["self"], start=start, end=end)
