"""What a language model's stage computes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from depthc.backends.staged import glue
from depthc.backends.staged.plan import cached_blocks
from depthc.backends.staged.writer import Writer, reading_also
from depthc.compiler import ops
from depthc.compiler.attention import ATTENDED
from depthc.compiler.decoder import CachedBlock
from depthc.compiler.piece import HIDDEN, MASK
from depthc.runtime.staged import schedule as names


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
            self._score(readers, reading_also(self.get, HIDDEN, prompts))
        else:
            (real,) = self.call(glue.all_real(width), [hidden], "gate")
            self._score(readers, reading_also(self.get, MASK, real))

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
        return self._block(block, reading_also(read, ATTENDED, attended))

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
