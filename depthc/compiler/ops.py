"""The ops of the IR. Each `forward` is the op's definition, to which every backend is held."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor, nn

from depthc.compiler.piece import MASK, VISITS, Piece
from depthc.compiler.state import State
from depthc.runtime.signature import PATH_INPUT, Signature


class Embed(nn.Module):
    """Everything before the first block: makes the stream and the side inputs."""

    def __init__(
        self, piece: Piece, row_axes: Mapping[str, int | None], signature: Signature
    ) -> None:
        super().__init__()
        self.piece = piece
        self.row_axes = row_axes
        self.signature = signature

    def forward(self, inputs: Mapping[str, Tensor]) -> State:
        hidden, *sides = self.piece(*(inputs[spec.name] for spec in self.signature.inputs))
        padding = self.signature.padding
        if padding is None:
            mask = hidden.new_ones(hidden.shape[:2], dtype=torch.bool)
        else:
            mask = inputs[padding.input] != padding.value
        rows = torch.arange(len(hidden), device=hidden.device)
        named = dict(zip(self.row_axes, sides, strict=True)) | {MASK: mask}
        axes = {**self.row_axes, MASK: 0}
        return State(hidden, rows, len(rows), named, axes, path=inputs.get(PATH_INPUT))


class Op(nn.Module):
    """A step that takes a State and gives one."""

    part: str | None = None  # Which half of its block the op runs; None for whole blocks.

    @property
    def blocks(self) -> list[int]:
        """The blocks that the op may run, by their index in the original model."""
        return []


class Block(Op):
    """One block of the model, or one half of it, for every running row."""

    def __init__(
        self, index: int, piece: Piece, position: int | None = None, part: str | None = None
    ) -> None:
        super().__init__()
        self.index = index
        self.piece = piece
        self.position = position  # When set, the only position of the result that is meaningful.
        self.part = part

    @property
    def blocks(self) -> list[int]:
        return [self.index]

    def forward(self, state: State) -> State:
        if len(state.rows) == 0:
            return state
        return replace(state, hidden=state.call(self.piece)[0])


class Parallel(Op):
    """Every block of the span reads the same stream, and their results are averaged."""

    def __init__(self, span: Sequence[Block]) -> None:
        super().__init__()
        self.span = nn.ModuleList(span)

    @property
    def body(self) -> list[Block]:
        return list(self.span)  # type: ignore[arg-type]

    @property
    def blocks(self) -> list[int]:
        return [block.index for block in self.body]

    def with_span(self, span: Sequence[Block]) -> Parallel:
        return Parallel(span)

    def forward(self, state: State) -> State:
        entering, streams = state.hidden, []
        for block in self.body:
            state = block(replace(state, hidden=entering))
            streams.append(state.hidden)
        return replace(state, hidden=torch.stack(streams).mean(0))


class Bridge(Op):
    """Makes another stream, and perhaps side inputs: for the next stack, or to start again."""

    def __init__(
        self,
        piece: Piece,
        row_axes: Mapping[str, int | None],
        stack: str | None = None,
        first: int = 0,
    ) -> None:
        super().__init__()
        self.piece = piece
        self.row_axes = row_axes
        self.stack = stack  # The one that it leads to, whose blocks count from `first`.
        self.first = first

    def forward(self, state: State) -> State:
        if len(state.rows) == 0:
            return state
        hidden, *made = state.call(self.piece)
        sides = {**state.sides, **dict(zip(self.row_axes, made, strict=True))}
        axes = {**state.row_axes, **self.row_axes}
        return replace(state, hidden=hidden, sides=sides, row_axes=axes)


class Control(Op):
    """An op whose gate decides for each row or token, and which adds their counts to the route."""

    def __init__(self, gate: Piece, per_token: bool) -> None:
        super().__init__()
        self.gate = gate
        self.per_token = per_token

    def forward(self, state: State) -> State:
        if len(state.rows) == 0:
            return state.record(state.rows)
        return self.decide(state)

    def decide(self, state: State) -> State:
        raise NotImplementedError


class SpanControl(Control):
    """A control op that runs a span of blocks up to `cap` times.

    A language model's gate that is not `per_token` decides once, from the prompt.
    """

    def __init__(
        self, span: Sequence[Block], gate: Piece, cap: int = 1, per_token: bool = False
    ) -> None:
        super().__init__(gate, per_token)
        self.cap = cap
        self.span = nn.Sequential(*span)
        self.part = next((block.part for block in span), None)

    @property
    def body(self) -> list[Block]:
        return list(self.span)  # type: ignore[arg-type]

    @property
    def blocks(self) -> list[int]:
        return [block.index for block in self.body]

    def with_span(self, span: Sequence[Block]) -> Self:
        return type(self)(span, self.gate, self.cap, self.per_token)

    def forward(self, state: State) -> State:
        turns = state.rows if len(state.rows) == 0 else None if self.per_token else state.settled()
        return self.decide(state) if turns is None else self.repeat(state, turns)

    def repeat(self, state: State, turns: Tensor) -> State:
        for turn in range(self.cap):
            state = state.on_rows(turns > turn, self.span)
        return state.record(turns)


class Skip(SpanControl):
    """The span runs for the rows that the gate scores above zero."""

    def decide(self, state: State) -> State:
        return self.repeat(state, state.scores(self.gate, self.per_token) > 0)


class Loop(SpanControl):
    """The span runs, and again while the gate scores a row above zero, `cap` times at most."""

    def decide(self, state: State) -> State:
        turns = torch.zeros_like(state.rows)
        going = torch.ones_like(turns, dtype=torch.bool)
        for _ in range(self.cap):
            state, turns = state.on_rows(going, self.span), turns + going
            if going.any():
                again = state.keep(going).scores(self.gate, self.per_token) > 0
                going = going.index_put((going,), again)
        return state.record(turns)


class Route(SpanControl):
    """The gate scores running the span 0, 1, 2, ... times, and each row takes its best."""

    def decide(self, state: State) -> State:
        return self.repeat(state, state.scores(self.gate, self.per_token).argmax(-1))


class Exit(Control):
    """A head answers, and the rows whose answer the gate scores above `threshold` leave.

    With a `history`, the gate also reads the answers of that many exits before it, latest first.
    """

    def __init__(
        self, head: Piece, gate: Piece, threshold: float, history: int = 0, per_token: bool = False
    ) -> None:
        super().__init__(gate, per_token)
        self.head = head
        self.threshold = threshold
        self.history = history

    def decide(self, state: State) -> State:
        answers = state.call(self.head)
        earlier = [past[state.rows] for past in state.history[: self.history]]
        leaves = self.gate(*answers, *earlier)[0] > self.threshold
        state = state.answer(answers)
        state = replace(state, history=(*state.answers, *state.history))
        return state.record(leaves).keep(~leaves)


class Leave(Control):
    """Tokens that score above `threshold` go straight to the model's own head."""

    def __init__(self, gate: Piece, threshold: float) -> None:
        super().__init__(gate, per_token=True)
        self.threshold = threshold

    def decide(self, state: State) -> State:
        leaves = state.call(self.gate)[0] > self.threshold
        return state.record(leaves).keep(~leaves)


class ReadPath(Op):
    """Turns the caller's path into the visits that later gates read. By default, each block once.

    A path is [rows or 1, steps], padded with -1. Whenever it fails to rise, a new sweep starts.
    """

    def __init__(self, block_count: int, sweeps: int) -> None:
        super().__init__()
        self.block_count = block_count
        self.sweeps = sweeps

    def forward(self, state: State) -> State:
        count, visits = self.block_count, self.block_count * self.sweeps
        path = torch.arange(count).to(state.rows)[None] if state.path is None else state.path
        sweeps = (path <= nn.functional.pad(path, (1, -1), value=-1)).cumsum(1)
        numbers = (sweeps * count + path).where(path >= 0, visits)
        return state.with_side(
            VISITS, nn.functional.one_hot(numbers, visits + 1).sum(1)[:, :-1].float()
        )


class Watch(Op):
    """Shows what a head would answer here. One run of a watched program prices every threshold."""

    def __init__(self, head: Piece) -> None:
        super().__init__()
        self.head = head

    def forward(self, state: State) -> State:
        return replace(state, watched=(*state.watched, *state.call(self.head)))


class Head(Op):
    """Everything after the last block: answers for the rows that are still running."""

    def __init__(self, piece: Piece) -> None:
        super().__init__()
        self.piece = piece

    def forward(self, state: State) -> State:
        return state.answer(state.call(self.piece)) if len(state.rows) else state
