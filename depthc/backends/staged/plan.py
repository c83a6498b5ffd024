"""Decides what each stage holds, so that the host is asked as seldom as it can be.

A stage ends by scoring the gates that follow it, on the stream as it then is. A skipped span leaves
the stream alone, so those scores hold until some row runs one, and a skip costs no round trip.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from depthc.compiler import ops
from depthc.compiler.decoder import CachedBlock
from depthc.compiler.fixed import FixedRouting
from depthc.compiler.flops import piece_cost
from depthc.compiler.graphs import EXPERT_PRODUCTS, op_name
from depthc.compiler.piece import Piece
from depthc.compiler.program import Program
from depthc.errors import BackendError
from depthc.runtime.staged.schedule import ACTIVE, ROWS, Step

_MOST_GATES_AT_ONCE = 8
_CHEAP_GATE = 0.01  # As a share of its span's FLOPs. A dearer one is never scored ahead of need.
_USUAL_LENGTH = 64
_UNGATED = (ops.Block, ops.Parallel, ops.Bridge, FixedRouting)

Reader = tuple[int, ops.Op]  # A step's number, and its gate, exit or head.


@dataclass(frozen=True)
class Part:
    """What one stage does."""

    body: tuple[ops.Op, ...] = ()
    readers: tuple[Reader, ...] = ()
    takers: str | None = None  # The input that lists the rows to run; None for all.
    readers_rows: str | None = None
    embeds: bool = False
    keys_only: bool = False
    stack: int = 0  # Whose stream it is given.

    @property
    def ends(self) -> bool:
        return any(isinstance(op, ops.Head) for _, op in self.readers)


@dataclass
class Plan:
    program: Program
    parts: list[Part] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)

    def __post_init__(self) -> None:
        _check(self.program)
        self._generates = self.program.origin.generates
        # Tokens that have left with no answer run no more blocks, and still need the head.
        self._parks = any(isinstance(op, ops.Leave) for op in self.program.body)
        self._stack = 0
        self._items = in_runs([*self.program.body, self.program.head])
        if not isinstance(self._items[0], tuple):
            self._items.insert(0, ())
        self._groups = self._reading_groups()
        for place, item in enumerate(self._items):
            self.steps.append(self._step(place, item))
            self._stack += (
                len(set(self.program.bridges) & set(item)) if isinstance(item, tuple) else 0
            )

    def _step(self, place: int, item: tuple[ops.Op, ...] | ops.Op) -> Step:
        left = any(isinstance(op, ops.Exit | ops.Leave) for op in self._items[:place])
        active = ACTIVE if left and not self._parks else None
        if isinstance(item, tuple):
            takers = active or (ROWS if left else None)
            ahead = self._ahead(place + 1, heads=not (left and self._parks))
            part = Part(item, ahead, takers, active, embeds=place == 0)
            return Step("run", self._add(part), idle=self._idle(item) if left else None)
        reader = None
        if self._needs_a_reader(place):
            reader = self._add(Part(readers=self._from(place), readers_rows=active))
        kind = "head" if isinstance(item, ops.Head) else type(item).__name__.lower()
        if not isinstance(item, ops.SpanControl):
            return Step(kind, reader=reader, threshold=getattr(item, "threshold", 0))
        loops = isinstance(item, ops.Loop)
        ahead = self._ahead(place + (not loops), heads=False, own=loops)
        stage = self._add(Part(tuple(item.body), ahead, ROWS, active))
        idle = self._idle(item.body) if item.per_token else None
        return Step(kind, stage, reader, idle, item.cap, by_prompt=self._by_prompt(item))

    def _reading_groups(self) -> dict[int, list[int]]:
        """For each step that reads the stream, the steps whose gates are scored along with it."""
        groups: dict[int, list[int]] = {}
        for place, item in enumerate(self._items):
            if not isinstance(item, tuple):
                last = groups.get(place - 1, [])
                before = self._items[place - 1]
                joins = isinstance(item, ops.Skip | ops.Route) and _is_cheap(item)
                joins &= isinstance(before, ops.SpanControl) and len(last) < _MOST_GATES_AT_ONCE
                joins &= not (self._by_prompt(item) or self._by_prompt(before))
                groups[place] = last if joins else []
                groups[place].append(place)
        return groups

    def _from(self, place: int) -> tuple[Reader, ...]:
        return tuple((n, self._items[n]) for n in self._groups[place] if n >= place)  # type: ignore[misc]

    def _ahead(self, place: int, heads: bool, own: bool = False) -> tuple[Reader, ...]:
        """What a stage can decide of the step at `place`. A head's weights go in one stage only."""
        item = self._items[place]
        is_head = isinstance(item, ops.Exit | ops.Head)
        runs_first = isinstance(item, tuple) or (isinstance(item, ops.Loop) and not own)
        if runs_first or self._by_prompt(item) or (is_head and not heads):
            return ()
        return self._from(place)

    def _needs_a_reader(self, place: int) -> bool:
        item, before = self._items[place], self._items[place - 1]
        if self._by_prompt(item):
            return True
        is_read = isinstance(before, tuple) and self.parts[self.steps[-1].stage or 0].readers
        return self._groups[place][0] == place and not (is_read or isinstance(item, ops.Loop))

    def _by_prompt(self, item: object) -> bool:
        return self._generates and isinstance(item, ops.SpanControl) and not item.per_token

    def _idle(self, body: Sequence[ops.Op]) -> int | None:
        leaves_keys = self._generates and bool(cached_blocks(body))
        return self._add(Part(tuple(body), keys_only=True)) if leaves_keys else None

    def _add(self, part: Part) -> int:
        part = replace(part, stack=self._stack)
        if part not in self.parts:
            self.parts.append(part)
        return self.parts.index(part)


def cached_blocks(body: Sequence[ops.Op]) -> list[CachedBlock]:
    """One for each visit, in order."""
    blocks = (b for op in body for b in (op.body if isinstance(op, ops.Parallel) else [op]))
    return [block for block in blocks if isinstance(block, CachedBlock)]


def in_runs(body: Sequence[ops.Op]) -> list[tuple[ops.Op, ...] | ops.Op]:
    """With each run of ungated ops as one tuple."""
    runs = itertools.groupby(body, lambda op: isinstance(op, _UNGATED))
    return [item for plain, run in runs for item in ([tuple(run)] if plain else run)]


def _is_cheap(op: ops.SpanControl) -> bool:
    gate, span = (
        piece_cost(p, False).at(_USUAL_LENGTH, _USUAL_LENGTH) for p in (op.gate, op.body[0].piece)
    )
    return gate <= _CHEAP_GATE * span * len(op.body)


def _check(program: Program) -> None:
    if program.sweeps is not None:
        raise BackendError("AnyPath is for the targets onnxruntime, and torch on a CPU.")
    for op in (op for op in program.modules() if isinstance(op, ops.Block)):
        nodes = (n for piece in op.modules() if isinstance(piece, Piece) for n in piece.graph.nodes)
        if any(op_name(node) in EXPERT_PRODUCTS for node in nodes):
            raise BackendError(
                f"Block {op.index} chooses experts, which a branch-free stage cannot do. Use the "
                "target onnxruntime."
            )
