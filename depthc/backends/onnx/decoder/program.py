"""Lowers a language model's Program. Loops are written out, as each turn has its own slots."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from depthc.backends.onnx.decoder.layout import Layout
from depthc.backends.onnx.decoder.projection import RotaryTables
from depthc.backends.onnx.decoder.visits import Takers, Visits
from depthc.backends.onnx.path import read_path
from depthc.backends.onnx.pieces import PieceLowering
from depthc.backends.onnx.scope import Scope
from depthc.compiler import ops
from depthc.compiler.decoder import TokenEmbed
from depthc.compiler.graphs import dims, results
from depthc.compiler.piece import HIDDEN, MASK, VISITS, Piece
from depthc.compiler.program import Program
from depthc.runtime.signature import KEEP_INPUT, PROMPT_ROUTE_INPUT, ROUTE_OUTPUT

_INT64, _BOOL = ir.DataType.INT64, ir.DataType.BOOL


def lower_decoder(program: Program, scope: Scope, pieces: PieceLowering) -> None:
    lowering = _Lowering(program, scope, pieces)
    for op in program.body:
        lowering.add(op)
    lowering.declare_outputs(program.head.piece)


class _Lowering:
    def __init__(self, program: Program, scope: Scope, pieces: PieceLowering) -> None:
        embed = program.embed
        assert isinstance(embed, TokenEmbed)
        self.scope, self.pieces = scope, pieces
        ids = ir.val("input_ids", _INT64, ["batch", "length"])
        mask = ir.val("attention_mask", _INT64, ["batch", "past_and_length"])
        scope.graph.inputs.extend([ids, mask])
        self.kept = scope.optional_input(KEEP_INPUT, np.array(0, np.int64), [])
        layout = self.layout = Layout(scope, ids, mask)
        tokens = dict(zip(embed.piece.input_names, (layout.ids, layout.positions), strict=True))
        self.hidden, *sides = pieces.call(scope, embed.piece, tokens.__getitem__, "embed")
        named = dict(zip(embed.row_axes, sides, strict=True))
        self.visits = Visits(scope, pieces, layout, named, RotaryTables(embed))
        self.staying: Takers | None = None  # After an exit, the tokens that have not left.
        self.route: list[ir.Value] = []
        self.given: dict[str, ir.Value] = {}  # By sequence, for gates that read the caller's path.

        controls = [op for op in program.body if isinstance(op, ops.Control)]
        if program.routes_by_prompt:
            undecided, shape = np.zeros((0, len(controls)), np.int64), ["decided", len(controls)]
            self.prompt_route = scope.optional_input(PROMPT_ROUTE_INPUT, undecided, shape)
            self.decided = scope.op("Cast", scope.op("Size", self.prompt_route), to=_BOOL)

    def add(self, op: ops.Op) -> None:
        match op:
            case ops.Block():
                self._through([op], self.staying)
            case ops.Parallel():
                streams = [self.visits.visit(b, self.hidden, self.staying) for b in op.body]
                self.hidden = self.scope.op("Mean", *streams)
            case ops.ReadPath():
                self.given[VISITS] = read_path(op, self.scope, self.layout.sequences)
            case ops.Leave():
                leaves = self.scope.op("Greater", self._scores(op.gate), np.float32(op.threshold))
                self.route.append(self._count(self._still_here(leaves)))
                self.staying = self._takers(self.scope.op("Not", leaves))
            case ops.Route():
                self._route(op)
            case ops.SpanControl():
                self._skip_or_loop(op)

    def declare_outputs(self, head: Piece) -> None:
        op, layout = self.scope.op, self.layout
        places = layout.last_columns(layout.at_place, op("Reshape", self.kept, [1]))
        last = {HIDDEN: op("Gather", op("Squeeze", self.hidden, [1]), places)}
        # The head is a fifth of a small model, so it is quantized as a block is.
        (logits,) = self.pieces.call(self.scope, head, last.__getitem__, "head", is_block=True)
        shape = ["batch", "kept", dims(results(head.graph)[0])[-1]]
        self.scope.output("logits", logits, ir.DataType.FLOAT, shape)
        if count := len(self.route):
            by_token = op(
                "Transpose", op("Reshape", op("Concat", *self.route, axis=0), [count, -1])
            )
            route = op(
                "Mul", op("Gather", by_token, layout.at_place), op("Unsqueeze", layout.new, [2])
            )
            self.scope.output(ROUTE_OUTPUT, route, _INT64, ["batch", "length", count])
        self.visits.cache.declare_outputs()

    def _skip_or_loop(self, op: ops.SpanControl) -> None:
        """A loop's first turn is not up to its gate."""
        scope, first = self.scope, int(isinstance(op, ops.Loop))
        turns, going = [], None
        if first:
            self._through(op.body, self.staying)
            everyone = scope.op("Squeeze", self.layout.all_real, [1])
            turns.append(self._count(self._still_here(everyone)))
        for turn in range(first, op.cap):
            passes = self._decision(
                op,
                lambda inner, scores: inner.op("Greater", scores, np.float32(0)),
                lambda inner, taken: inner.op("Greater", taken, turn),  # noqa: B023
            )
            going = passes if going is None else scope.op("And", going, passes)
            turns.append(self._take_turn(op, going))
        self._record(turns)

    def _route(self, op: ops.Route) -> None:
        chosen = self._decision(
            op,
            lambda inner, scores: inner.op("ArgMax", scores, axis=1, keepdims=0),
            lambda _, taken: taken,
        )
        due = [self.scope.op("Greater", chosen, turn) for turn in range(op.cap)]
        self._record([self._take_turn(op, going) for going in due])

    def _decision(
        self,
        op: ops.SpanControl,
        from_scores: Callable[[Scope, ir.Value], ir.Value],
        from_route: Callable[[Scope, ir.Value], ir.Value],
    ) -> ir.Value:
        """For each token, or for each sequence: by its prompt, or as an earlier call found."""
        if op.per_token:
            return from_scores(self.scope, self._scores(op.gate))
        if self.given:
            (scores,) = self.pieces.call(self.scope, op.gate, self.given.__getitem__, "gate")
            return from_scores(self.scope, scores)

        def recall(inner: Scope) -> list[ir.Value]:
            taken = inner.op("Gather", self.prompt_route, len(self.route), axis=1)
            return [from_route(inner, taken)]

        def decide(inner: Scope) -> list[ir.Value]:
            prompts = {HIDDEN: self.layout.spread(inner, self.hidden), MASK: self.layout.chunk_mask}
            return [
                from_scores(inner, *self.pieces.call(inner, op.gate, prompts.__getitem__, "gate"))
            ]

        return self.scope.if_(self.decided, recall, decide)[0]

    def _scores(self, gate: Piece) -> ir.Value:
        tokens = {HIDDEN: self.hidden, MASK: self.layout.all_real}
        return self.pieces.call(self.scope, gate, tokens.__getitem__, "gate")[0]

    def _take_turn(self, op: ops.SpanControl, going: ir.Value) -> ir.Value:
        """Gives 1 for each token that took it."""
        if op.per_token:
            takers = self._takers(going)
        else:
            tokens = self.scope.op("Gather", going, self.layout.owners)
            takers = Takers(tokens, self.scope.op("ReduceMax", tokens, keepdims=0), going)
        self._through(op.body, takers)
        return self._count(takers.tokens)

    def _through(self, blocks: Sequence[ops.Block], takers: Takers | None) -> None:
        for block in blocks:
            self.hidden = self.visits.visit(block, self.hidden, takers)

    def _takers(self, tokens: ir.Value) -> Takers:
        tokens = self._still_here(tokens)
        return Takers(tokens, self.scope.op("ReduceMax", tokens, keepdims=0))

    def _still_here(self, tokens: ir.Value) -> ir.Value:
        return tokens if self.staying is None else self.scope.op("And", tokens, self.staying.tokens)

    def _count(self, flags: ir.Value) -> ir.Value:
        return self.scope.op("Cast", flags, to=_INT64)

    def _record(self, turns: Sequence[ir.Value]) -> None:
        total, *others = turns
        for turn in others:
            total = self.scope.op("Add", total, turn)
        self.route.append(total)
