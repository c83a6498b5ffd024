"""The exit head that Budget fits."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

from depthc.policies.gates import BuiltIn, first_token

_POOLS = 4
_HIDDEN_AWAY = -1e4


class TokenHead(BuiltIn):
    """Reads every token through a narrow layer, mixes neighbours, then pools in three ways.

    In early blocks the evidence sits in a few tokens and has not reached the first one, so a
    linear map of pooled features misses it. This costs under 1% of a BERT-base block's FLOPs.

    With `matching`, each token also learns how like it the nearest other token is. For a pair of
    texts that tells what one has and the other lacks, which no pooling of single tokens can.
    """

    def __init__(self, width: int, outputs: int, inner: int = 64, matching: bool = False) -> None:
        super().__init__(width=width, outputs=outputs, inner=inner, matching=matching)
        self.match = nn.Linear(1, inner + _POOLS, bias=False) if matching else None
        self.narrow = nn.Linear(width, inner + _POOLS)
        self.neighbours = nn.Linear(3 * inner, inner)
        self.mix = nn.Linear(3 * inner, inner)
        self.answer = nn.Linear(4 * inner, outputs)

    @torch.no_grad()
    def rescale(self, scale: float, shift: Tensor) -> None:
        """Change the weights so that the answer becomes `answer * scale + shift`."""
        self.answer.weight *= scale
        self.answer.bias.mul_(scale).add_(shift.to(self.answer.bias.device))

    def forward(self, hidden: Tensor, mask: Tensor) -> Tensor:
        real = mask.unsqueeze(-1).to(hidden.dtype)
        narrowed = self.narrow(hidden)
        if self.match is not None:
            narrowed = narrowed + self.match(_nearest_likeness(hidden, real))
        tokens, attention = narrowed.split([self.settings["inner"], _POOLS], dim=-1)
        tokens = functional.gelu(tokens) * real
        shifted = functional.pad(tokens, (0, 0, 1, 1))
        window = torch.cat([shifted[:, :-2], tokens, shifted[:, 2:]], dim=-1)
        tokens = tokens + functional.gelu(self.neighbours(window))

        padding = (1 - real) * _HIDDEN_AWAY
        weights = (attention + padding).softmax(dim=1).unsqueeze(-1)
        attended = (tokens.unflatten(-1, (_POOLS, -1)) * weights).sum(1).flatten(1)
        first = (tokens * first_token(real)).sum(1)
        pooled = torch.cat([attended, (tokens + padding).amax(1), first], dim=-1)
        return self.answer(torch.cat([pooled, functional.gelu(self.mix(pooled))], dim=-1))


def _nearest_likeness(hidden: Tensor, real: Tensor) -> Tensor:
    """[rows, tokens, 1]: a token's greatest cosine with another, scaled to run from -2 to 2."""
    apart = (
        hidden - (hidden * real).sum(1, keepdim=True) / real.sum(1, keepdim=True).clamp(min=1)
    ) * real
    unit = apart * (apart * apart).sum(-1, keepdim=True).clamp(min=1e-12).rsqrt()
    place = real.cumsum(1)
    others = (unit @ unit.transpose(1, 2)) * (place != place.transpose(1, 2))
    return 4 * others.amax(-1, keepdim=True) - 2
