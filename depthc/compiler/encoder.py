"""The ops of a model without a cache, once its tokens take routes of their own.

The control ops are the same as any model's: to them each token is a row.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from depthc.compiler import ops
from depthc.compiler.opening import OpenBlock, Takers
from depthc.compiler.piece import MASK
from depthc.compiler.state import State
from depthc.compiler.tokens import ByToken, Layout


@dataclass(frozen=True, kw_only=True)
class GridState(ByToken):
    sequences: State  # As the embedding left them, for their side inputs.

    def by_row(self, values: Tensor) -> Tensor:
        everyone = values.new_zeros(self.batch_size).index_put((self.rows,), values)
        return self.layout.spread(everyone).sum(1) / self.layout.real.sum(1)

    def answers_by_row(self) -> tuple[Tensor, ...]:
        return tuple(self.layout.spread(answer.squeeze(1)) for answer in self.answers)


class SplitTokens(ops.Embed):
    def forward(self, inputs: Mapping[str, Tensor]) -> GridState:
        sequences = super().forward(inputs)
        real = sequences.read(MASK)
        hidden = sequences.hidden[real].unsqueeze(1)
        return GridState(
            hidden,
            torch.arange(len(hidden), device=hidden.device),
            len(hidden),
            {MASK: real.new_ones(len(hidden), 1)},
            {MASK: 0},
            layout=Layout(real, real.shape[1]),
            parked=hidden,
            sequences=sequences,
        )


class TokenBlock(OpenBlock):
    """A sequence with no running token costs nothing."""

    def forward(self, state: State) -> State:
        assert isinstance(state, GridState)
        if len(state.rows) == 0:
            return state
        owners, columns = state.layout.real.nonzero()[state.rows].unbind(1)
        live, among, counts = owners.unique(return_inverse=True, return_counts=True)
        sequences = replace(state.sequences, hidden=state.grid()[live], rows=live)
        filled = torch.arange(int(counts.max()), device=live.device) < counts.unsqueeze(1)

        def spread(own: Tensor) -> Tensor:
            blank = own.new_zeros(*sequences.hidden.shape[:2], own.shape[2])
            return blank.index_put((among, columns), own.squeeze(1))

        slots = Layout(filled, filled.shape[1])
        takers = Takers(
            slots.spread(columns),
            spread,
            to_slots=lambda own: slots.spread(own.squeeze(1)),
            from_slots=lambda found: found[filled].unsqueeze(1),
        )
        hidden = self.on(sequences.read, takers)
        return replace(state, hidden=hidden.to(state.hidden.dtype))


class JoinTokens(ops.Head):
    """After exits with heads, it answers for the tokens that are left. Otherwise it reads all."""

    def forward(self, state: State) -> State:
        assert isinstance(state, GridState)
        if not state.answers:
            whole = replace(state.sequences, hidden=state.grid())
            return replace(state, answers=whole.call(self.piece))
        answered = super().forward(state)
        assert isinstance(answered, GridState)
        return replace(state, answers=answered.answers_by_row())
