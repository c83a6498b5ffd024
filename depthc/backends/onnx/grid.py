"""Lowers a model without a cache whose tokens take routes of their own.

The stream holds every real token, packed. Each step is one If, never nested, so that its weights
are pre-packed: it gathers its tokens, runs them, and puts them back.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from depthc.backends.onnx.control import Stream
from depthc.backends.onnx.kernels import attention
from depthc.backends.onnx.pack import layout_of, places_of, spread_attention, unpack
from depthc.backends.onnx.rows import Rows, any_of, put_rows
from depthc.backends.onnx.scope import Scope
from depthc.compiler import ops
from depthc.compiler.opening import FewQueries
from depthc.compiler.piece import HIDDEN, MASK, QUERIES, Piece

_INT64 = ir.DataType.INT64
Flags = ir.Value | None  # One bool a token. None where all of them are meant.
Values = list[ir.Value]


class Grid:
    def __init__(self, start: Stream) -> None:
        self.pieces, self.scope, self.sequences = start.pieces, start.scope, start.rows
        self.op = self.scope.op
        self.hidden = self.op("Squeeze", start.hidden, [0])  # [tokens, width]
        self.zeros = self.op("Expand", 0, self.op("Shape", self.hidden, end=1))
        self.running: Flags = None
        self.answers: Values = []
        self.route: Values = []

    def take(self, op: Any) -> None:
        if isinstance(op, ops.Block):
            self._turn([op], self.running)
        elif isinstance(op, ops.Loop):
            self.route.append(self._loop(op))
        elif isinstance(op, ops.SpanControl):
            self.route.append(turns := self._decide(op, self.running))
            for turn in range(op.cap):
                self._turn(op.body, self.op("Greater", turns, turn))
        else:
            self.route.append(leaves := self._decide(op, self.running))
            stays = self.op("Equal", leaves, 0)
            self.running = stays if self.running is None else self.op("And", self.running, stays)

    def finish(self, head: Piece) -> tuple[Values, ir.Value]:
        """The model's outputs, and the route as [rows, length, controls]."""
        slots, op = self.sequences.slots, self.op
        route = op("Concat", *(op("Unsqueeze", counts, [1]) for counts in self.route), axis=1)
        real = op("Cast", op("Unsqueeze", self.sequences.read(MASK), [2]), to=_INT64)
        route = op("Mul", op("Gather", route, slots), real)
        if not self.answers:
            whole = Stream(
                self.pieces, self.scope, self.sequences, op("Unsqueeze", self.hidden, [0])
            )
            return whole.call(head, "head"), route
        answers = self._on(
            self.running, self.answers, lambda s, ids: self._read(s, ids, head, "head")
        )
        return [op("Gather", op("Squeeze", answer, [1]), slots) for answer in answers], route

    def _loop(self, op: ops.Loop) -> ir.Value:
        going = self.running
        turns = (
            self.op("Add", self.zeros, 1) if going is None else self.op("Cast", going, to=_INT64)
        )
        for turn in range(op.cap):
            if turn:
                again = self._decide(op, going)
                turns, going = self.op("Add", turns, again), self.op("Greater", again, 0)
            self._turn(op.body, going)
        return turns

    def _decide(self, op: Any, among: Flags) -> ir.Value:
        """A count for every token, 0 for those that are not asked. An exit answers for them too."""

        def decide(scope: Scope, ids: ir.Value | None) -> Values:
            if isinstance(op, ops.Exit):
                answers = self._read(scope, ids, op.head, "exit")
                given = dict(zip(op.gate.input_names, answers, strict=True)).__getitem__
                (scores,) = self.pieces.call(scope, op.gate, given, "gate")
            else:
                answers, (scores,) = [], self._read(scope, ids, op.gate, "gate")
            if isinstance(op, ops.Route):
                return [scope.op("ArgMax", scores, axis=1, keepdims=0)]
            passes = scope.op("Greater", scores, np.float32(getattr(op, "threshold", 0)))
            return [scope.op("Cast", passes, to=_INT64), *answers]

        earlier = self.answers if isinstance(op, ops.Exit) else []
        counts, *answers = self._on(among, [self.zeros, *earlier], decide)
        self.answers = answers or self.answers
        return counts

    def _read(self, scope: Scope, ids: ir.Value | None, piece: Piece, label: str) -> Values:
        """For a piece that sees each token as a row."""
        hidden = self.hidden if ids is None else scope.op("Gather", self.hidden, ids)
        hidden = scope.op("Unsqueeze", hidden, [1])
        given = {HIDDEN: hidden, MASK: scope.op("Expand", True, scope.op("Shape", hidden, end=2))}
        return self.pieces.call(scope, piece, given.__getitem__, label, tokenwise=True)

    def _turn(self, blocks: Sequence[Any], chosen: Flags) -> None:
        def run(scope: Scope, _: ir.Value | None) -> Values:
            visit = _Visit(self, scope, chosen)
            for block in blocks:
                visit.through(block)
            return [scope.op("Squeeze", visit.own, [0])]

        (self.hidden,) = self._on(chosen, [self.hidden], run)

    def _on(
        self, chosen: Flags, wholes: Values, run: Callable[[Scope, ir.Value | None], Values]
    ) -> Values:
        """`wholes`, with the chosen tokens' entries as `run` gives them."""
        if chosen is None:
            return run(self.scope, None)

        def some(scope: Scope) -> Values:
            pairs = zip(wholes, run(scope, ids := places_of(scope, chosen)), strict=True)
            return [put_rows(scope, whole, ids, part) for whole, part in pairs]

        return self.scope.if_(any_of(self.scope, chosen), some, lambda _: wholes)


class _Visit:
    """Some tokens on their way through blocks, with the sequences that they belong to."""

    def __init__(self, grid: Grid, scope: Scope, chosen: Flags) -> None:
        self.pieces, self.scope, self.rows, op = grid.pieces, scope, grid.sequences, scope.op
        self.all = op("Unsqueeze", grid.hidden, [0])
        self.places: ir.Value | None = None
        if chosen is not None:
            by_row = unpack(scope, op("Unsqueeze", chosen, [0]), self.rows.slots)
            live = op("ReduceMax", op("And", by_row, self.rows.read(MASK)), [1], keepdims=0)
            choice = self.rows.choose(scope, live)
            self.all, self.rows = choice.take(self.all), Rows(self.rows.batch, scope, choice.ids)
            flags = op("Gather", chosen, choice.stream_places)
            self.places, self.flags = places_of(scope, flags), op("Unsqueeze", flags, [1])
            self.nearest = op("Sub", op("CumSum", op("Cast", flags, to=_INT64), 0), 1)
        self.own = self._taken(self.all)

    def through(self, block: Any) -> None:
        label = f"block{block.index}"

        def call(piece: Piece, read: Callable[[str], ir.Value], tokenwise: bool) -> Values:
            return self.pieces.call(
                self.scope, piece, read, label, is_block=True, tokenwise=tokenwise
            )

        queries = block.query and call(block.query, lambda _: self.own, True)[0]
        if block.few and self.places is not None:
            keys = call(block.few.keys, lambda _: self.all, True)
            mixed = [self._attend(self.scope.labelled(label), block.few, [queries, *keys])]
        else:  # A token that passes by borrows a neighbour's query, and its result is dropped.
            given = {HIDDEN: self.all, QUERIES: queries and self._spread(queries)}
            _, *found = call(block.mix, lambda name: given.get(name) or self.rows.read(name), False)
            mixed = list(map(self._taken, found))
        inputs = zip(block.piece.input_names, [self.own, *mixed], strict=True)
        (self.own,) = call(block.piece, dict(inputs).__getitem__, True)
        new = self._spread(self.own)
        self.all = new if self.places is None else self.scope.op("Where", self.flags, new, self.all)

    def _attend(self, outer: Scope, few: FewQueries, operands: Values) -> ir.Value:
        rows, mask = self.rows, self.rows.read(few.mask) if few.mask else None
        attributes: dict[str, Any] = {"q_num_heads": few.heads, "kv_num_heads": few.heads}
        attributes |= {} if few.scale is None else {"scale": float(few.scale)}

        def one_row(scope: Scope) -> Values:
            own = mask and scope.op("Gather", mask, self.places, axis=2)
            return [attention(scope, *operands, own, **attributes)]

        def several(scope: Scope) -> Values:
            op = scope.op
            taking = op("Gather", op("Squeeze", self.flags, [1]), rows.slots)
            counts = op("ReduceSum", op("Cast", op("And", taking, rows.read(MASK)), to=_INT64), [1])
            filled = op("Less", op("Range", 0, op("ReduceMax", counts, keepdims=0), 1), counts)
            tokens, slots = layout_of(scope, filled)
            in_grid = op("Gather", op("Gather", rows.tokens, self.places), slots)
            own = mask and op("Unsqueeze", op("Gather", op("Flatten", mask, axis=3), in_grid), [1])
            layouts = slots, rows.slots, rows.slots
            return [spread_attention(scope, tokens, layouts, operands, own, **attributes)]

        return outer.if_(rows.one_full_row, one_row, several)[0]

    def _taken(self, packed: ir.Value) -> ir.Value:
        return (
            packed if self.places is None else self.scope.op("Gather", packed, self.places, axis=1)
        )

    def _spread(self, own: ir.Value) -> ir.Value:
        return own if self.places is None else self.scope.op("Gather", own, self.nearest, axis=1)
