"""Says once what a stage computes. torch runs that at once, and ONNX writes it down."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, Self

import torch

from depthc.backends.staged import glue
from depthc.backends.staged.gates import merged
from depthc.backends.staged.half import in_half, stream_dtype
from depthc.backends.staged.plan import Part, cached_blocks
from depthc.compiler import ops
from depthc.compiler.attention import ATTENDED
from depthc.compiler.decoder import CachedBlock
from depthc.compiler.graphs import dims, results
from depthc.compiler.piece import HIDDEN, MASK, QUERIES, Piece
from depthc.compiler.program import Program
from depthc.runtime.staged import schedule as names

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


class Pieces:
    """What the stages of one program share."""

    def __init__(self, program: Program, precision: str) -> None:
        self.program = program
        self.narrow = torch.float32 if precision == "fp32" else torch.float16
        self.stream = torch.float32 if precision == "fp32" else stream_dtype(program)
        self.width = dims(program.embed.piece.stream)[-1]
        generates = program.origin.generates
        self.embedding = program.embed.piece if generates else glue.with_mask(program.embed)
        self.embedded = {**program.embed.row_axes, **({} if generates else {MASK: 0})}
        self.sides = {
            n: a for lead in program.bridges for n, a in lead.row_axes.items()
        } | self.embedded
        self.unspread = functools.cache(glue.unspread)
        self.merged, self._in_half = functools.cache(merged), functools.cache(in_half)

    def typed(self, piece: Piece, dtypes: tuple[torch.dtype, ...]) -> Piece:
        is_exact = self.narrow == torch.float32
        return piece if is_exact else self._in_half(piece, dtypes, piece is self.embedding)

    def writer(self, maker: Maker) -> Writer:
        if self.program.routes_tokens:
            return GridWriter(self, maker)
        return (TokenWriter if self.program.origin.generates else Writer)(self, maker)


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
            here = _with(read, HIDDEN, hidden)
            if isinstance(op, ops.Bridge):
                hidden, *sides = self.named(op.piece, here, "bridge")
                hidden = self.maker.cast(hidden, self.pieces.stream)
                self._give_sides(op.row_axes, sides)
            else:
                hidden = self._side_by_side(op, functools.partial(self._block, read=here))
        self._put_back(hidden, None if self.head_follows else takers)
        if takers is not None:
            self._views[takers] = _with(read, HIDDEN, hidden)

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


class TokenWriter(Writer):
    """Its rows are the places of the grid. All leave keys, and only the takers run the rest."""

    visits = 0  # The next one's slot, counted within the stage.

    def through(self, body: Sequence[ops.Op], takers: str | None) -> None:
        for op in body:
            hidden = self._side_by_side(op, lambda block: self._visit(block, takers))
            self._put_back(hidden, takers)

    def leave_keys(self, body: Sequence[ops.Op]) -> None:
        for block in cached_blocks(body):
            self._write(block, *self.named(block.keys, self.get, f"block{block.index}"))

    def read(self, readers: Sequence[ops.Op], rows: str | None) -> None:
        first, hidden, width = readers[0], self.get(HIDDEN), self.pieces.width
        if isinstance(first, ops.Head):
            kept = self.call(glue.to_grid(width), [hidden, self.get(names.KEPT)], "head")
            self._answer(self.call(first.piece, kept, "head"))
        elif isinstance(first, ops.SpanControl) and not first.per_token:
            (prompts,) = self.call(glue.to_grid(width), [hidden, self.get(names.GRID)], "gate")
            self._score(readers, _with(self.get, HIDDEN, prompts))
        else:
            (real,) = self.call(glue.all_real(width), [hidden], "gate")
            self._score(readers, _with(self.get, MASK, real))

    def _visit(self, block: ops.Block, takers: str | None) -> Any:
        read, label = self.view(takers), f"block{block.index}"
        if not isinstance(block, CachedBlock):
            return self._block(block, read)
        if takers is None:
            queries, *keys = self.named(block.project, read, label)
        else:
            keys = list(self.named(block.keys, self.get, label))
            (own,) = self.named(block.query, read, label)
            queries = self.maker.take(own, self.get(names.AMONG_ROWS), 0)
        past = self.get(names.PAST.format(self.visits))
        inputs = [queries, past, self._write(block, *keys), self._seen(block)]
        (attended,) = self.call(glue.attending(block.attention), inputs, label)
        attended = attended if takers is None else self.maker.take(attended, self.get(takers), 0)
        return self._block(block, _with(read, ATTENDED, attended))

    def _write(self, block: CachedBlock, *keys_and_values: Any) -> Any:
        inputs = [self.maker.cast(part, self.pieces.narrow) for part in keys_and_values]
        (new,) = self.call(
            glue.entries(block.attention), [*inputs, self.get(names.POSITIONS)], "cache"
        )
        self.give(names.NEW.format(self.visits), new)
        self.visits += 1
        return new

    def _seen(self, block: CachedBlock) -> Any:
        if (name := repr(block.attention)) not in self.values:
            positions = [self.get(names.POSITIONS), self.get(names.PAST_POSITIONS)]
            (self.values[name],) = self.call(glue.in_view(block.attention), positions, "mask")
        return self.values[name]


class GridWriter(Writer):
    """For a model without a cache whose tokens take their own routes. Its rows are the grid's."""

    def through(self, body: Sequence[Any], takers: str | None) -> None:
        for block in body:
            read: Read = self.get
            label, hidden = f"block{block.index}", self._flat(self.get(HIDDEN))
            own = self._taken(hidden, takers)
            if block.query is not None:
                (queries,) = self.call(block.query, [own], label)
                if takers is not None:
                    (blank,) = self.call(
                        glue.blank(dims(results(block.query.graph)[0])[2]), [hidden], "grid"
                    )
                    blank = self.maker.cast(blank, self.maker.dtype(queries))
                    queries = self.maker.put(blank, self.get(takers), queries)
                read = _with(read, QUERIES, self._grid(queries))
            _, *mixed = self.named(block.mix, read, label)
            inputs = [own, *(self._taken(self._flat(part), takers) for part in mixed)]
            own = self.maker.cast(self.call(block.piece, inputs, label)[0], self.pieces.stream)
            self.give(
                HIDDEN,
                self._grid(
                    own if takers is None else self.maker.put(hidden, self.get(takers), own)
                ),
            )

    def read(self, readers: Sequence[ops.Op], rows: str | None) -> None:
        if isinstance(head := readers[0], ops.Head) and rows is None:  # No exit has answered.
            self._answer(self.named(head.piece, self.get, "head"))
        else:
            super().read(readers, rows)

    def view(self, rows: str | None) -> Read:
        hidden = self._taken(self._flat(self.get(HIDDEN)), rows)
        (real,) = self.call(glue.all_real(self.pieces.width), [hidden], "gate")
        return {HIDDEN: hidden, MASK: real}.__getitem__

    def _taken(self, tokens: Any, rows: str | None) -> Any:
        return tokens if rows is None else self.maker.take(tokens, self.get(rows), 0)

    def _flat(self, grid: Any) -> Any:
        return self.call(glue.as_tokens(), [grid], "grid")[0]

    def _grid(self, tokens: Any) -> Any:
        return self.call(glue.as_grid(), [tokens, self.get(MASK)], "grid")[0]


def _with(read: Read, name: str, value: Any) -> Read:
    return lambda wanted: value if wanted == name else read(wanted)
