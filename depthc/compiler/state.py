"""The value that flows from op to op when a Program is interpreted."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from depthc.compiler.piece import HIDDEN, Piece


@dataclass(frozen=True)
class State:
    hidden: Tensor  # The residual stream of the rows that are still running.
    rows: Tensor  # Their places in the batch.
    batch_size: int
    sides: Mapping[str, Tensor]  # Masks, positions and the like, for the whole batch.
    row_axes: Mapping[str, int | None]
    answers: tuple[Tensor, ...] = ()  # The model's outputs, for the whole batch.
    route: tuple[Tensor, ...] = ()  # For each control op so far, its count for every row.
    history: tuple[Tensor, ...] = ()  # `answers` as each exit left it, latest first.
    watched: tuple[Tensor, ...] = ()
    path: Tensor | None = None  # The caller's, for a program that takes one.

    def with_side(self, name: str, by_input: Tensor) -> Self:
        """A new side input, from a value for each row of the call, or one for all."""
        side = by_input.expand(self.batch_size, *by_input.shape[1:])
        return replace(self, sides={**self.sides, name: side}, row_axes={**self.row_axes, name: 0})

    def read(self, name: str) -> Tensor:
        """The stream or a side input, for the running rows."""
        if name == HIDDEN:
            return self.hidden
        axis = self.row_axes[name]
        if axis is None or len(self.rows) == self.batch_size:
            return self.sides[name]
        return self.sides[name].index_select(axis, self.rows)

    def call(self, piece: Piece) -> tuple[Tensor, ...]:
        return piece(*map(self.read, piece.input_names))

    def scores(self, gate: Piece, per_token: bool) -> Tensor:
        """What a gate makes of each running row."""
        return self.call(gate)[0]

    def settled(self) -> Tensor | None:
        """Each row's turns at the next control op, if an earlier call has fixed them."""
        return None

    def by_row(self, values: Tensor) -> Tensor:
        """From a number for each running row to one for each row that training counts."""
        return values

    def keep(self, chosen: Tensor) -> Self:
        return replace(self, hidden=self.hidden[chosen], rows=self.rows[chosen])

    def on_rows(self, chosen: Tensor, run: Callable[[State], State]) -> State:
        """Put the chosen rows through `run`. Nothing is computed for the others."""
        if not chosen.any():
            return self
        if chosen.all():
            return run(self)
        updated = run(self.keep(chosen)).hidden
        return replace(self, hidden=self.hidden.index_put((chosen,), updated))

    def answer(self, outputs: tuple[Tensor, ...]) -> State:
        """Give the running rows these answers, in place of any that they had."""
        if self.answers:
            pairs = zip(self.answers, outputs, strict=True)
            outputs = tuple(old.index_put((self.rows,), new) for old, new in pairs)
        return replace(self, answers=outputs)

    def record(self, counts: Tensor) -> State:
        """Add a control op's count for each running row to the route."""
        column = torch.zeros(self.batch_size, dtype=torch.int64, device=self.rows.device)
        return replace(self, route=(*self.route, column.index_put((self.rows,), counts.long())))
