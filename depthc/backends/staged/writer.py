"""Says once what a stage computes. torch runs that at once, and ONNX writes it down."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, Self

import torch

from depthc.backends.staged.plan import Part
from depthc.compiler import ops
from depthc.compiler.piece import HIDDEN, Piece
from depthc.runtime.staged import schedule as names

if TYPE_CHECKING:
    from depthc.backends.staged.pieces import Pieces

Read = Callable[[str], Any]


class Maker(Protocol):
    """Makes an engine's values."""

    def input(self, name: str) -> Any: ...
    def dtype(self, value: Any) -> torch.dtype: ...
    def cast(self, value: Any, dtype: torch.dtype) -> Any: ...
    def call(self, piece: Piece, inputs: Sequence[Any], label: str) -> Sequence[Any]: ...
    def take(self, whole: Any, rows: Any, axis: int) -> Any: ...
    def put(self, whole: Any, rows: Any, part: Any) -> Any: ...
    def mean(self, streams: Sequence[Any]) -> Any: ...


class Writer:
    def __init__(self, pieces: Pieces, maker: Maker) -> None:
        self.pieces, self.maker = pieces, maker
        self.values: dict[str, Any] = {}  # By the names that the dispatcher knows.
        self.results: list[str] = []
        self._views: dict[str, Read] = {}
        self.head_follows = False  # Whether nothing but the head reads the last block.

    def stage(self, part: Part) -> dict[str, Any]:
        self.head_follows = part.ends
        if part.embeds:
            self.embed()
        if part.keys_only:
            self.leave_keys(part.body)
        elif part.body:
            self.through(part.body, part.takers)
        if part.readers:
            self.read([op for _, op in part.readers], part.readers_rows)
        carried = {HIDDEN, *self.pieces.sides} if part.ends else ()
        return {
            name: self.values[name] for name in dict.fromkeys(self.results) if name not in carried
        }

    def within(self, maker: Maker) -> Self:
        """For a branch, which sees these values and changes none."""
        inner = copy.copy(self)
        inner.maker, inner.values, inner.results, inner._views = maker, dict(self.values), [], {}
        return inner

    def get(self, name: str) -> Any:
        return self.values[name] if name in self.values else self.maker.input(name)

    def give(self, name: str, value: Any) -> None:
        self.values[name] = value
        self.results.append(name)

    def embed(self) -> None:
        piece = self.pieces.embedding
        inputs = [self.get(names.INPUT.format(n)) for n in range(len(piece.input_names))]
        hidden, *sides = self.call(piece, inputs, "embed")
        self.give(HIDDEN, self.maker.cast(hidden, self.pieces.stream))
        self._give_sides(self.pieces.embedded, sides)

    def _give_sides(self, named: Iterable[str], sides: Sequence[Any]) -> None:
        for name, side in zip(named, sides, strict=True):
            is_float = self.maker.dtype(side).is_floating_point
            self.give(name, self.maker.cast(side, torch.float32) if is_float else side)

    def through(self, body: Sequence[ops.Op], takers: str | None) -> None:
        read = self.view(takers)
        hidden = read(HIDDEN)
        for op in body:
            here = reading_also(read, HIDDEN, hidden)
            if isinstance(op, ops.Bridge):
                hidden, *sides = self.named(op.piece, here, "bridge")
                hidden = self.maker.cast(hidden, self.pieces.stream)
                self._give_sides(op.row_axes, sides)
            else:
                hidden = self._side_by_side(op, functools.partial(self._block, read=here))
        self._put_back(hidden, None if self.head_follows else takers)
        if takers is not None:
            self._views[takers] = reading_also(read, HIDDEN, hidden)

    def leave_keys(self, body: Sequence[ops.Op]) -> None:
        """Only a language model has any."""

    def read(self, readers: Sequence[ops.Op], rows: str | None) -> None:
        """Scores gates, or has an exit or the head answer."""
        read, first = self.view(rows), readers[0]
        if isinstance(first, ops.Head):
            self._answer(self.named(first.piece, read, "head"))
        elif isinstance(first, ops.Exit):
            answers = self._answer(self.named(first.head, read, "exit"))
            answers += [read(names.EARLIER.format(back)) for back in range(first.history)]
            self._score(
                readers, dict(zip(first.gate.input_names, answers, strict=True)).__getitem__
            )
        else:
            self._score(readers, read)

    def view(self, rows: str | None) -> Read:
        """The values of some of the rows."""

        def read(name: str) -> Any:
            axis = self.pieces.sides.get(name, 0)
            return (
                self.get(name)
                if axis is None
                else self.maker.take(self.get(name), self.get(rows or ""), axis)
            )

        return self.get if rows is None else self._views.setdefault(rows, functools.cache(read))

    def call(self, piece: Piece, inputs: Sequence[Any], label: str) -> Sequence[Any]:
        typed = self.pieces.typed(piece, tuple(map(self.maker.dtype, inputs)))
        return self.maker.call(typed, inputs, label)

    def named(self, piece: Piece, read: Read, label: str) -> Sequence[Any]:
        return self.call(piece, list(map(read, piece.input_names)), label)

    def _side_by_side(self, op: Any, visit: Callable[[ops.Block], Any]) -> Any:
        return (
            self.maker.mean(list(map(visit, op.body)))
            if isinstance(op, ops.Parallel)
            else visit(op)
        )

    def _block(self, block: ops.Block, read: Read) -> Any:
        # TensorRT cannot build a head that picks from a spread token, once a graph has an If.
        is_bare = self.head_follows and block.position in (0, -1)
        piece = self.pieces.unspread(block.piece) if is_bare else block.piece
        (hidden,) = self.named(piece, read, f"block{block.index}")
        return self.maker.cast(hidden, self.pieces.stream)

    def _put_back(self, hidden: Any, takers: str | None) -> None:
        whole = (
            hidden if takers is None else self.maker.put(self.get(HIDDEN), self.get(takers), hidden)
        )
        self.give(HIDDEN, whole)
        self._views.clear()

    def _answer(self, outputs: Sequence[Any]) -> list[Any]:
        for number, output in enumerate(outputs):
            is_half = self.maker.dtype(output) == torch.float16
            self.give(
                names.OUTPUT.format(number),
                self.maker.cast(output, torch.float32) if is_half else output,
            )
        return [self.values[name] for name in self.results[-len(outputs) :]]

    def _score(self, readers: Sequence[Any], read: Read) -> None:
        (scores,) = self.named(self.pieces.merged(tuple(op.gate for op in readers)), read, "gate")
        self.give(names.SCORES, self.maker.cast(scores, torch.float32))


def reading_also(read: Read, name: str, value: Any) -> Read:
    return lambda wanted: value if wanted == name else read(wanted)
