"""What a stage computes for a model without a cache whose tokens take their own routes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from depthc.backends.staged import glue
from depthc.backends.staged.writer import Read, Writer, reading_also
from depthc.compiler import ops
from depthc.compiler.graphs import dims, results
from depthc.compiler.piece import HIDDEN, MASK, QUERIES


class GridWriter(Writer):
    """Its rows are the places of the grid, padding included."""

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
                read = reading_also(read, QUERIES, self._grid(queries))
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
