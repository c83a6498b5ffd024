"""Writes a stage's values into an ONNX graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import from_torch_dtype, to_torch_dtype

from depthc.backends.onnx.pieces import PieceLowering
from depthc.backends.onnx.rows import put_rows
from depthc.backends.onnx.scope import Scope
from depthc.backends.staged.ports import bound_as
from depthc.compiler.piece import Piece
from depthc.runtime.staged.schedule import RESULT_SUFFIX, Port


@dataclass(frozen=True)
class OnnxMaker:
    scope: Scope
    lowering: PieceLowering
    describe: Callable[[str], tuple[torch.dtype, Port]]
    _inputs: dict[str, ir.Value] = field(default_factory=dict)

    def within(self, scope: Scope) -> OnnxMaker:
        return replace(self, scope=scope)

    def input(self, name: str) -> ir.Value:
        if name not in self._inputs:
            dtype, port = self.describe(name)
            bound = ir.val(name, ir.DataType.from_numpy(np.dtype(port.dtype)), port.shape)
            self.scope.root.graph.inputs.append(bound)
            self._inputs[name] = self.within(self.scope.root).cast(bound, dtype)
        return self._inputs[name]

    def output(self, name: str, value: ir.Value) -> None:
        """Through Identity, because TensorRT's output may not be an input too."""
        dtype = getattr(torch, bound_as(self.dtype(value)))
        result = typed(self.scope.op("Identity", self.cast(value, dtype)), dtype)
        result.name = name + RESULT_SUFFIX
        self.scope.graph.outputs.append(result)

    def dtype(self, value: ir.Value) -> torch.dtype:
        assert value.dtype is not None
        return to_torch_dtype(value.dtype)

    def cast(self, value: ir.Value, dtype: torch.dtype) -> ir.Value:
        if self.dtype(value) == dtype:
            return value
        return typed(self.scope.op("Cast", value, to=from_torch_dtype(dtype)), dtype)

    def call(self, piece: Piece, inputs: Sequence[ir.Value], label: str) -> list[ir.Value]:
        read = dict(zip(piece.input_names, inputs, strict=True)).__getitem__
        found = self.lowering.call(
            self.scope, piece, read, label, is_block=label.startswith("block")
        )
        return list(map(typed, found, piece.result_types))

    def take(self, whole: ir.Value, rows: ir.Value, axis: int) -> ir.Value:
        return typed(self.scope.op("Gather", whole, rows, axis=axis), self.dtype(whole))

    def put(self, whole: ir.Value, rows: ir.Value, part: ir.Value) -> ir.Value:
        return typed(
            put_rows(self.scope, whole, self.cast(rows, torch.int64), part), self.dtype(whole)
        )

    def mean(self, streams: Sequence[ir.Value]) -> ir.Value:
        return typed(self.scope.op("Mean", *streams), self.dtype(streams[0]))


def typed(value: ir.Value, dtype: torch.dtype) -> ir.Value:
    value.dtype = from_torch_dtype(dtype)
    return value
