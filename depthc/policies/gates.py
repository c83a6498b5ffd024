"""Built-in gates. They are ordinary modules, with no privilege over a user's own."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from depthc.errors import PolicyError

POOLINGS = ("mean", "cls", "random")

_START_PROBABILITY = 0.9
_GOLDEN_SECTION = (math.sqrt(5) - 1) / 2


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


class SemanticGate(BuiltIn):
    """Pools the tokens, and projects to `inner` features and then to one logit.

    The block runs where the logit's sigmoid is above 0.5. It starts at 0.9 for every row.
    `normed` scales its input to unit size, for streams that grow from block to block.
    """

    def __init__(
        self, width: int, inner: int = 64, pooling: str = "mean", normed: bool = False
    ) -> None:
        super().__init__(width=width, inner=inner, pooling=pooling, normed=normed)
        if pooling not in POOLINGS:
            raise PolicyError(f"No pooling {pooling!r}; expected one of {', '.join(POOLINGS)}.")
        self.project = nn.Linear(width, inner)
        self.score = nn.Linear(inner, 1)
        nn.init.zeros_(self.project.weight)
        nn.init.zeros_(self.project.bias)
        nn.init.constant_(self.score.bias, math.log(_START_PROBABILITY / (1 - _START_PROBABILITY)))

    def forward(self, hidden: Tensor, mask: Tensor) -> Tensor:
        if hidden.shape[1] > 1:  # A lone token is its own pool.
            hidden = self._token_weights(mask.to(hidden.dtype)).unsqueeze(1) @ hidden
        if self.settings["normed"]:
            hidden = nn.functional.rms_norm(hidden, hidden.shape[-1:], eps=1e-6)
        return self.score(self.project(hidden.flatten(1)))

    def _token_weights(self, real: Tensor) -> Tensor:
        if self.settings["pooling"] == "mean":
            return _mean_weights(real)
        if self.settings["pooling"] == "cls":
            return first_token(real)
        # A row must always take one route, so its "random" token is a hash of its length.
        length = real.sum(1, keepdim=True)
        turn = length * _GOLDEN_SECTION
        return real * (real.cumsum(1) == ((turn - turn.floor()) * length).floor() + 1)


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


class ChanceMargin(Margin):
    """The same lead in probability, which also sees how much the other classes take together."""

    def forward(self, logits: Tensor) -> Tensor:
        return super().forward(logits.softmax(dim=-1))


class LabelMargin(BuiltIn):
    """An exit's gate for multi-label answers: how far the least certain label is from flipping."""

    def forward(self, logits: Tensor) -> Tensor:
        return logits.abs().amin(dim=-1)


class DistanceFrom(BuiltIn):
    """An exit's gate for a regression: how far the answer lies from a typical one."""

    def __init__(self, centre: float) -> None:
        super().__init__(centre=float(centre))

    def forward(self, answers: Tensor) -> Tensor:
        return (answers - self.settings["centre"]).abs().amin(dim=-1)


class Unlikely(BuiltIn):
    """A token's gate, where the answer is a span: how low both of its logits are."""

    def forward(self, start: Tensor, end: Tensor) -> Tensor:
        return -torch.cat([start, end], dim=1).amax(dim=1)


class Certainty(BuiltIn):
    """An exit's gate: minus the entropy of the answer, in nats."""

    def forward(self, logits: Tensor) -> Tensor:
        chances = logits.softmax(dim=-1)
        return (chances * chances.clamp(min=1e-30).log()).sum(-1)


class Patience(BuiltIn):
    """An exit's gate: how many exits in a row, just before this one, chose the same class."""

    def forward(self, logits: Tensor, *earlier: Tensor) -> Tensor:
        chosen = logits.argmax(dim=-1, keepdim=True)
        past = torch.cat([answer.unsqueeze(1) for answer in earlier], dim=1).argmax(dim=-1)
        return ((past != chosen).float().cumsum(1) == 0).float().sum(1)
