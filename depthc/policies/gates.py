"""Built-in gates. They are ordinary modules, with no privilege over a user's own."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn


def masked_mean(hidden: Tensor, mask: Tensor) -> Tensor:
    """The mean of [rows, tokens, features] over each row's real tokens."""
    return (_mean_weights(mask.to(hidden.dtype)).unsqueeze(1) @ hidden).flatten(1)


def first_token(real: Tensor) -> Tensor:
    """1 on each row's first real token, on whichever side the row is padded."""
    return real * (real.cumsum(1) == 1)


def pool(hidden: Tensor, mask: Tensor) -> Tensor:
    """A row's first token beside its mean token."""
    real = mask.to(hidden.dtype)
    weights = [part.unsqueeze(1) for part in (first_token(real), _mean_weights(real))]
    return (torch.cat(weights, dim=1) @ hidden).flatten(1)


def _mean_weights(real: Tensor) -> Tensor:
    return real / real.sum(1, keepdim=True).clamp(min=1)


class BuiltIn(nn.Module):
    """A module that a policy file can rebuild from its name and `settings`."""

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self.settings = settings

    @property
    def graph_key(self) -> Hashable:
        """Modules with equal keys differ in their weights alone, so one trace serves them all."""
        is_ours = type(self).__module__.startswith(__package__)  # A subclass may hold more state.
        return (type(self), *self.settings.items(), *self.state_dict()) if is_ours else None


class PooledLinear(BuiltIn):
    """A linear map of the first and the mean token: a gate, a head or a router."""

    def __init__(self, width: int, outputs: int = 1) -> None:
        super().__init__(width=width, outputs=outputs)
        self.linear = nn.Linear(2 * width, outputs)

    def forward(self, hidden: Tensor, mask: Tensor) -> Tensor:
        return self.linear(pool(hidden, mask))


class ConstantGate(BuiltIn):
    """Gives every row one score. The compiler folds it away."""

    def __init__(self, score: float) -> None:
        super().__init__(score=float(score))

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden.new_full(hidden.shape[:1], self.settings["score"])


class Margin(BuiltIn):
    """An exit's gate: the best class's lead over the second, in logits."""

    def forward(self, logits: Tensor) -> Tensor:
        best = logits.topk(2, dim=-1).values
        return best[..., 0] - best[..., 1]


class LabelMargin(BuiltIn):
    """An exit's gate for multi-label answers: how far the least certain label is from flipping."""

    def forward(self, logits: Tensor) -> Tensor:
        return logits.abs().amin(dim=-1)
