"""A subset of the batch's rows, as ONNX values: its side inputs and the layout of its stream."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from depthc.backends.onnx.pack import LAYOUT, layout_of, places_of, with_first
from depthc.backends.onnx.scope import Scope
from depthc.compiler.piece import MASK

_KEPT = "kept"


@dataclass(frozen=True)
class Batch:
    """The side inputs of the whole batch, from which every subset takes its own."""

    sides: Mapping[str, ir.Value]
    row_axes: Mapping[str, int | None]

    @property
    def packed(self) -> bool:
        return _KEPT in self.sides

    def keeping(self, kept: ir.Value) -> Batch:
        """For a stream that holds just these tokens."""
        return Batch({**self.sides, _KEPT: kept}, {**self.row_axes, _KEPT: 0})

    def with_packing(self, scope: Scope) -> Batch:
        return self.keeping(with_first(scope, self.sides[MASK]))


class Rows:
    """Values are made on first use, in the scope in which these rows were chosen."""

    def __init__(self, batch: Batch, scope: Scope, ids: ir.Value | None = None) -> None:
        self.batch = batch
        self.scope = scope
        self._ids = ids  # Places in the batch. None for all of it.
        self._sides: dict[str, ir.Value] = {}

    def read(self, name: str) -> ir.Value:
        if name in LAYOUT:
            return getattr(self, name)
        if name not in self._sides:
            self._sides[name] = self.of_batch(self.batch.sides[name], self.batch.row_axes[name])
        return self._sides[name]

    def of_batch(self, whole: ir.Value, axis: int | None = 0) -> ir.Value:
        """These rows' part of a value that covers the whole batch."""
        if self._ids is None or axis is None:
            return whole
        return self.scope.op("Gather", whole, self._ids, axis=axis)

    @cached_property
    def count(self) -> ir.Value:
        """The number of rows, shaped [1]."""
        return self.scope.op("Shape", self._ids or self.batch.sides[MASK], end=1)

    @property
    def tokens(self) -> ir.Value:
        return self._layout[0]

    @property
    def slots(self) -> ir.Value:
        return self._layout[1]

    @cached_property
    def one_full_row(self) -> ir.Value:
        """Whether this is a single row with no padding, whose packed form is its padded form."""
        op = self.scope.op
        packed_shape = op("Concat", [1], op("Shape", self.tokens), axis=0)
        return op("ReduceMin", op("Equal", op("Shape", self.read(_KEPT)), packed_shape), keepdims=0)

    @cached_property
    def _layout(self) -> tuple[ir.Value, ir.Value]:
        return layout_of(self.scope, self.read(_KEPT))

    def choose(self, scope: Scope, chosen: ir.Value) -> Choice:
        """The rows for which `chosen`, one bool a row, holds."""
        places = places_of(scope, chosen)
        ids = places if self._ids is None else scope.op("Gather", self._ids, places)
        if not self.batch.packed:
            return Choice(scope, places, ids, places, axis=0)
        row_of_token = scope.op("Div", self.tokens, scope.op("Shape", self.read(_KEPT), start=1))
        tokens = places_of(scope, scope.op("Gather", chosen, row_of_token))
        return Choice(scope, places, ids, tokens, axis=1)

    def spread(self, counts: ir.Value) -> ir.Value:
        """One int64 for each of these rows, as one for each row of the batch."""
        if self._ids is None:
            return counts
        return put_rows(self.scope, batch_zeros(self.batch, self.scope), self._ids, counts)

    def answer(self, old: ir.Value, new: ir.Value) -> ir.Value:
        """The whole batch's answers, with these rows' replaced."""
        if self._ids is None:
            return new
        return put_rows(self.scope, old, self._ids, new)


@dataclass(frozen=True)
class Choice:
    """Some of a set of rows, and how to move their part of the stream out and back."""

    scope: Scope
    places: ir.Value  # Among the rows chosen from.
    ids: ir.Value  # In the batch.
    stream_places: ir.Value
    axis: int

    def take(self, hidden: ir.Value) -> ir.Value:
        return self.scope.op("Gather", hidden, self.stream_places, axis=self.axis)

    def put(self, hidden: ir.Value, updated: ir.Value) -> ir.Value:
        if self.axis == 0:
            return put_rows(self.scope, hidden, self.stream_places, updated)
        old, new = (self.scope.op("Squeeze", stream, [0]) for stream in (hidden, updated))
        return self.scope.op("Unsqueeze", put_rows(self.scope, old, self.stream_places, new), [0])


def any_of(scope: Scope, flags: ir.Value) -> ir.Value:
    return scope.op("ReduceMax", flags, keepdims=0)


def put_rows(scope: Scope, whole: ir.Value, places: ir.Value, part: ir.Value) -> ir.Value:
    return scope.op("ScatterND", whole, scope.op("Unsqueeze", places, [1]), part)


def batch_zeros(batch: Batch, scope: Scope) -> ir.Value:
    rows = scope.op("Shape", batch.sides[MASK], end=1)
    return scope.op("ConstantOfShape", rows, value=ir.tensor(np.zeros(1, np.int64)))
