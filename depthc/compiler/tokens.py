"""States in which each real token is a row of its own, and a language model's cache."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from depthc.compiler.attention import Attention
from depthc.compiler.piece import HIDDEN, Piece
from depthc.compiler.state import State


@dataclass(frozen=True)
class Layout:
    """Where the tokens of one call belong."""

    mask: Tensor  # [sequences, earlier and new tokens], True on the real ones.
    length: int  # How many of its columns are new.

    @property
    def real(self) -> Tensor:
        return self.mask[:, -self.length :]

    @cached_property
    def owners(self) -> Tensor:
        """Each token's sequence."""
        return self.real.nonzero()[:, 0]

    @cached_property
    def grid_positions(self) -> Tensor:
        """[sequences, length]. Padding is not counted, so it moves no token."""
        return (self.mask.cumsum(1)[:, -self.length :] - 1).clamp(min=0)

    @cached_property
    def positions(self) -> Tensor:
        return self.grid_positions[self.real]

    def spread(self, by_token: Tensor) -> Tensor:
        """From [tokens, ...] to [sequences, length, ...], with zeros for padding."""
        grid = by_token.new_zeros(*self.real.shape, *by_token.shape[1:])
        return grid.index_put((self.real,), by_token)


@dataclass
class Cache:
    """Keys and values by position, in one slot for each visit to a block."""

    capacity: int
    slots: dict[int, Tensor] = field(default_factory=dict)

    def write(self, slot: int, layout: Layout, keys: Tensor, values: Tensor) -> Tensor:
        """Takes [tokens, heads, 1, size] twice. Gives [2, sequences, heads, so far, size]."""
        new = torch.stack([keys, values.to(keys.dtype)], dim=1).squeeze(3)
        if slot not in self.slots:
            shape = 2, len(layout.mask), new.shape[2], self.capacity, new.shape[3]
            self.slots[slot] = new.new_zeros(shape)
        self.slots[slot][:, layout.owners, :, layout.positions] = new
        return self.slots[slot][:, :, :, : layout.mask.shape[1]]


@dataclass(frozen=True, kw_only=True)
class ByToken(State):
    """Each real token is a row, so every control op can decide for it: [tokens, 1, width]."""

    layout: Layout
    parked: Tensor  # Every token's stream, as it was when some last stopped running.

    def everyone(self) -> Self:
        """With the tokens that are not running, too."""
        if len(self.rows) == self.batch_size:
            return self
        rows = torch.arange(self.batch_size, device=self.rows.device)
        return replace(self, hidden=self.parked.index_put((self.rows,), self.hidden), rows=rows)

    def keep(self, chosen: Tensor) -> Self:
        return replace(super().keep(chosen), parked=self.everyone().hidden)

    def grid(self) -> Tensor:
        """Everyone's stream, as [sequences, length, width]."""
        return self.layout.spread(self.everyone().hidden.squeeze(1))


@dataclass(frozen=True, kw_only=True)
class TokenState(ByToken):
    """A language model's."""

    cache: Cache
    visits: int = 0  # The next visit's slot.
    prompt_route: Tensor | None = None  # [sequences, controls], once the prompt has been read.
    kept: int = 0  # How many of the last columns the head answers for; 0 for all.

    def with_side(self, name: str, by_input: Tensor) -> TokenState:
        by_input = by_input.expand(len(self.layout.mask), *by_input.shape[1:])
        return super().with_side(name, by_input[self.layout.owners])

    def on_rows(self, chosen: Tensor, run: Callable[[State], State]) -> TokenState:
        """`run` is called even for no token, because later ones need these ones' keys."""
        after = run(self.keep(chosen))
        assert isinstance(after, TokenState)
        hidden = self.hidden.index_put((chosen,), after.hidden)
        return replace(self, hidden=hidden, visits=after.visits)

    def scores(self, gate: Piece, per_token: bool) -> Tensor:
        if per_token or HIDDEN not in gate.input_names:
            return super().scores(gate, per_token)
        # The gate reads the prompts whole, and each token takes its own sequence's score.
        layout = self.layout
        sequences, owners = layout.owners[self.rows].unique(return_inverse=True)
        return gate(self.grid()[sequences], layout.real[sequences])[0][owners]

    def settled(self) -> Tensor | None:
        if self.prompt_route is None:
            return None
        return self.prompt_route[self.layout.owners, len(self.route)]

    def attend(self, attention: Attention, queries: Tensor, past: Tensor) -> Tensor:
        """For the running tokens, from and to [tokens, heads, 1, size]."""
        layout = self.layout
        everyone = queries.new_zeros(self.batch_size, attention.heads, attention.size)
        grid = layout.spread(everyone.index_put((self.rows,), queries.squeeze(2)))
        columns = torch.arange(past.shape[3], device=past.device)
        behind = layout.grid_positions[:, None, :, None] - columns
        seen = (behind >= 0) & (behind < (attention.window or past.shape[3]))
        attended = functional.scaled_dot_product_attention(
            grid.transpose(1, 2), past[0], past[1], seen, scale=attention.scale, enable_gqa=True
        )
        return attended.transpose(1, 2)[layout.real][self.rows].unsqueeze(2)
