"""Lowers the ops that run blocks: plain, or behind If and Loop with a route for each row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from depthc.backends.onnx.pieces import PieceLowering
from depthc.backends.onnx.rows import Batch, Rows, any_of, put_rows
from depthc.backends.onnx.scope import Scope
from depthc.compiler import ops
from depthc.compiler.fixed import FixedRouting
from depthc.compiler.piece import HIDDEN, Piece

_FLOAT, _INT64, _BOOL = ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.BOOL
_MOST_WRITTEN_OUT = 2  # Turns of a route. Inside a Loop, its weights would not be pre-packed.


@dataclass(frozen=True)
class Stream:
    """The stream of some rows, in some scope: the ONNX counterpart of the interpreter's State."""

    pieces: PieceLowering
    scope: Scope
    rows: Rows
    hidden: ir.Value

    def call(self, piece: Piece, label: str, **kind: bool) -> list[ir.Value]:
        def read(name: str) -> ir.Value:
            return self.hidden if name == HIDDEN else self.rows.read(name)

        return self.pieces.call(self.scope, piece, read, label, **kind)

    def through(self, blocks: Sequence[ops.Block | FixedRouting]) -> Stream:
        stream = self
        for block in blocks:
            (hidden,) = stream.call(block.piece, f"block{block.index}", is_block=True)
            stream = replace(stream, hidden=hidden)
        return stream

    def across(self, bridge: ops.Bridge) -> Stream:
        """One that makes side inputs has the whole batch, as no row has left before it."""
        hidden, *sides = self.call(bridge.piece, "bridge", gives_stream=True)
        if not sides:
            return replace(self, hidden=hidden)
        made, batch = dict(zip(bridge.row_axes, sides, strict=True)), self.rows.batch
        batch = Batch({**batch.sides, **made}, {**batch.row_axes, **bridge.row_axes})
        return replace(self, rows=Rows(batch, self.scope), hidden=hidden)

    def side_by_side(self, blocks: Sequence[ops.Block]) -> Stream:
        streams = [self.through([block]).hidden for block in blocks]
        return replace(self, hidden=self.scope.op("Mean", *streams))

    def passes(self, gate: Piece) -> ir.Value:
        return self.scope.op("Greater", *self.call(gate, "gate"), np.float32(0))


def lower_span(op: ops.SpanControl, stream: Stream) -> tuple[Stream, ir.Value]:
    """The stream after the op, and each row's number of turns."""
    if isinstance(op, ops.Skip):
        hidden, turns = _skip(op, stream)
    elif isinstance(op, ops.Loop):
        hidden, turns = _loop(op, stream)
    else:
        hidden, turns = _route(op, stream)
    return replace(stream, hidden=hidden), turns


def _skip(op: ops.SpanControl, stream: Stream) -> tuple[ir.Value, ir.Value]:
    runs = stream.passes(op.gate)
    (hidden,) = _on_rows(stream, runs, lambda some: [some.through(op.body).hidden])
    return hidden, stream.scope.op("Cast", runs, to=_INT64)


def _loop(op: ops.Loop, stream: Stream) -> tuple[ir.Value, ir.Value]:
    def run(some: Stream) -> list[ir.Value]:
        after = some.through(op.body)
        return [after.hidden, after.passes(op.gate)]

    def turn(
        scope: Scope, _: ir.Value, hidden: ir.Value, going: ir.Value, turns: ir.Value
    ) -> list[ir.Value]:
        hidden, again = _on_rows(replace(stream, scope=scope, hidden=hidden), going, run, going)
        turns = scope.op("Add", turns, scope.op("Cast", going, to=_INT64))
        return [any_of(scope, again), hidden, again, turns]

    everyone, zeros = (stream.scope.op("Expand", fill, stream.rows.count) for fill in (True, 0))
    carried = [(stream.hidden, _FLOAT), (everyone, _BOOL), (zeros, _INT64)]
    hidden, _, turns = stream.scope.loop(op.cap, carried, turn)
    return hidden, turns


def _route(op: ops.SpanControl, stream: Stream) -> tuple[ir.Value, ir.Value]:
    turns = stream.scope.op("ArgMax", *stream.call(op.gate, "gate"), axis=1, keepdims=0)

    def turn(scope: Scope, number: Any, hidden: ir.Value) -> list[ir.Value]:
        here = replace(stream, scope=scope, hidden=hidden)
        due = scope.op("Greater", turns, number)
        return [
            any_of(scope, due),
            *_on_rows(here, due, lambda some: [some.through(op.body).hidden]),
        ]

    hidden = stream.hidden
    if op.cap > _MOST_WRITTEN_OUT:
        return stream.scope.loop(op.cap, [(hidden, _FLOAT)], turn)[0], turns
    for number in range(op.cap):
        _, hidden = turn(stream.scope, number, hidden)
    return hidden, turns


def _on_rows(
    stream: Stream, chosen: ir.Value, run: Callable[[Stream], list[ir.Value]], *per_row: ir.Value
) -> list[ir.Value]:
    """Put the chosen rows through `run`, which gives their stream and their `per_row` values.

    With all rows chosen nothing is gathered, and with none nothing runs.
    """

    def some_rows(scope: Scope) -> list[ir.Value]:
        choice = stream.rows.choose(scope, chosen)
        rows = Rows(stream.rows.batch, scope, choice.ids)
        hidden, *values = run(Stream(stream.pieces, scope, rows, choice.take(stream.hidden)))
        pairs = zip(per_row, values, strict=True)
        merged = [put_rows(scope, old, choice.places, new) for old, new in pairs]
        return [choice.put(stream.hidden, hidden), *merged]

    def not_all_rows(scope: Scope) -> list[ir.Value]:
        return scope.if_(any_of(scope, chosen), some_rows, lambda _: [stream.hidden, *per_row])

    all_chosen = stream.scope.op("ReduceMin", chosen, keepdims=0)
    return stream.scope.if_(
        all_chosen, lambda scope: run(replace(stream, scope=scope)), not_all_rows
    )
