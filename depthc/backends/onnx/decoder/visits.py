"""Lowers one visit to a block, by all of the tokens or by some.

Each gated visit is one If at the top level, because ONNX Runtime does not pre-pack a weight that
is read two branches deep.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from depthc.backends.onnx.decoder.cache import Cache, Slot
from depthc.backends.onnx.decoder.layout import Layout
from depthc.backends.onnx.decoder.projection import RotaryTables, after_attention, side_by_side
from depthc.backends.onnx.pieces import PieceLowering
from depthc.backends.onnx.scope import Scope
from depthc.compiler import ops
from depthc.compiler.attention import ATTENDED
from depthc.compiler.decoder import CachedBlock
from depthc.compiler.piece import HIDDEN, Piece

_HOMES = "homes"

Read = Callable[[str], ir.Value]


@dataclass(frozen=True)
class Takers:
    """The tokens that take a turn."""

    tokens: ir.Value  # A bool for each.
    any: ir.Value
    sequences: ir.Value | None = None  # Where whole sequences do, a bool for each of those.


class Visits:
    def __init__(
        self,
        scope: Scope,
        pieces: PieceLowering,
        layout: Layout,
        sides: Mapping[str, ir.Value],
        rotary: RotaryTables,
    ) -> None:
        self.scope = scope
        self.pieces = pieces
        self.layout = layout
        self.sides = {**sides, _HOMES: layout.homes}
        self.rotary = rotary
        self.cache = Cache(scope, layout)
        self._side_by_side = functools.cache(side_by_side)
        self._rest = functools.cache(after_attention)

    def visit(self, block: ops.Block, hidden: ir.Value, takers: Takers | None) -> ir.Value:
        """The stream after it."""
        visit = _Visit(self, block, self.scope, (self.sides | {HIDDEN: hidden}).__getitem__)
        if not isinstance(block, CachedBlock):
            return visit.tokenwise(takers)
        slot = self.cache.next_slot(block.attention, self.rotary.of(block))
        if takers is None:
            hidden, *present = visit.by_all(block, slot)
        elif takers.sequences is None:
            hidden, *present = visit.by_tokens(block, slot, takers)
        else:
            hidden, *present = visit.by_sequences(block, slot, takers)
        self.cache.fill(slot, present)
        return hidden


@dataclass(frozen=True)
class _Visit:
    """Each method gives the stream, then the slot's keys and values."""

    shared: Visits
    block: ops.Block
    scope: Scope
    read: Read

    def tokenwise(self, takers: Takers | None) -> ir.Value:
        if takers is None:
            return self._call(self.block.piece)
        return self._if_any(takers, lambda some: [some._call(self.block.piece)], lambda _: [])[0]

    def by_all(self, block: CachedBlock, slot: Slot) -> list[ir.Value]:
        projected = slot.layout.spread(self.scope, self._project(block.project, slot))
        return self._finish(*slot.attend(self.scope, projected))

    def by_tokens(self, block: CachedBlock, slot: Slot, takers: Takers) -> list[ir.Value]:
        """Every token leaves its keys and values."""
        keys, spec = self._project(block.keys, slot), slot.attention

        def run(some: _Visit) -> list[ir.Value]:
            queries = some._scattered(some._project(block.query, slot), spec.heads * spec.size)
            projected = some.scope.op(
                "Concat", queries, slot.layout.spread(some.scope, keys), axis=2
            )
            return some._finish(*slot.attend(some.scope, projected))

        return self._if_any(takers, run, lambda scope: slot.write(scope, keys))

    def by_sequences(self, block: CachedBlock, slot: Slot, takers: Takers) -> list[ir.Value]:
        """A sequence that skips the block will never read the slot, so it leaves nothing there."""
        spec = slot.attention

        def run(some: _Visit) -> list[ir.Value]:
            width = (spec.heads + 2 * spec.key_heads) * spec.size
            projected = some._scattered(some._project(block.project, slot), width)
            return some._finish(*slot.attend(some.scope, projected, takers.sequences))

        return self._if_any(takers, run, lambda _: slot.past)

    def _if_any(
        self,
        takers: Takers,
        run: Callable[[_Visit], list[ir.Value]],
        otherwise: Callable[[Scope], list[ir.Value]],
    ) -> list[ir.Value]:
        hidden = self.read(HIDDEN)

        def some(scope: Scope) -> list[ir.Value]:
            def chosen(whole: ir.Value) -> ir.Value:
                return scope.op("Compress", whole, takers.tokens, axis=0)

            read = functools.cache(lambda name: chosen(self.read(name)))
            updated, *present = run(replace(self, scope=scope, read=read))
            places = chosen(self.shared.layout.numbers)
            return [scope.op("ScatterND", hidden, places, updated), *present]

        return self.scope.if_(takers.any, some, lambda scope: [hidden, *otherwise(scope)])

    def _project(self, piece: Piece, slot: Slot) -> ir.Value:
        return self._call(self.shared._side_by_side(piece, unturned=slot.tables is not None))

    def _scattered(self, by_token: ir.Value, width: int) -> ir.Value:
        zeros = self.shared.layout.zeros(width)
        return self.scope.op("ScatterND", zeros, self.read(_HOMES), by_token)

    def _finish(self, chunk: ir.Value, *present: ir.Value) -> list[ir.Value]:
        attended = self.scope.op("GatherND", chunk, self.read(_HOMES))
        after = replace(self, read=lambda name: attended if name == ATTENDED else self.read(name))
        return [after._call(self.shared._rest(self.block.piece)), *present]

    def _call(self, piece: Piece) -> ir.Value:
        label = f"block{self.block.index}"
        return self.shared.pieces.call(self.scope, piece, self.read, label, is_block=True)[0]
