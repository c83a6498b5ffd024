"""The exit heads that Budget fits."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

from depthc.policies.gates import BuiltIn, first_token, masked_mean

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

    def narrowed(self, hidden: Tensor) -> Tensor:
        return self.narrow(hidden)

    def forward(self, hidden: Tensor, mask: Tensor) -> Tensor:
        real = mask.unsqueeze(-1).to(hidden.dtype)
        narrowed = self.narrowed(hidden)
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


class LearningHead(TokenHead):
    """A TokenHead with standardised inputs and answers, so one learning rate suits every model."""

    def __init__(self, width: int, outputs: int, inner: int, matching: bool) -> None:
        super().__init__(width, outputs, inner, matching)
        self.centre, self.spread, self.scale, self.shift = (
            nn.Parameter(torch.ones(size), requires_grad=False) for size in (width, width, 1, 1)
        )

    @torch.no_grad()
    def standardise(self, tokens: Tensor, scale: float, shift: float) -> None:
        """`tokens` is a sample of what the head reads; the others describe its answers."""
        self.centre.copy_(tokens.mean(0))
        self.spread.copy_(tokens.std(0).clamp(min=1e-4))
        self.scale.fill_(scale)
        self.shift.fill_(shift)

    def narrowed(self, hidden: Tensor) -> Tensor:
        return self.narrow((hidden - self.centre) / self.spread)

    def forward(self, hidden: Tensor, mask: Tensor) -> Tensor:
        return super().forward(hidden, mask) * self.scale + self.shift

    @torch.no_grad()
    def finished(self) -> TokenHead:
        """The same function, with the standardisation folded into the weights."""
        with torch.device("meta"):
            head = TokenHead(**self.settings)
        own = self.state_dict()
        head.load_state_dict({name: own[name].clone() for name in head.state_dict()}, assign=True)
        head.narrow.weight /= self.spread
        head.narrow.bias.sub_(head.narrow.weight @ self.centre)
        head.rescale(float(self.scale), self.shift)
        return head.eval()


class Tagging(BuiltIn):
    """A head for single tokens, with one narrow layer. With `apart`, each output is a tensor."""

    def __init__(self, width: int, outputs: int, inner: int = 128, apart: bool = False) -> None:
        super().__init__(width=width, outputs=outputs, inner=inner, apart=apart)
        self.narrow = nn.Linear(width, inner)
        self.answer = nn.Linear(inner, outputs)

    def logits(self, hidden: Tensor) -> Tensor:
        normed = functional.layer_norm(hidden, hidden.shape[-1:])
        return self.answer(functional.gelu(self.narrow(normed)))

    def forward(self, hidden: Tensor) -> Tensor | tuple[Tensor, ...]:
        logits = self.logits(hidden)
        return logits.unbind(-1) if self.settings["apart"] else logits


def _nearest_likeness(hidden: Tensor, real: Tensor) -> Tensor:
    """[rows, tokens, 1]: a token's greatest cosine with another, scaled to run from -2 to 2."""
    apart = (hidden - masked_mean(hidden, real.squeeze(-1)).unsqueeze(1)) * real
    unit = apart * (apart * apart).sum(-1, keepdim=True).clamp(min=1e-12).rsqrt()
    place = real.cumsum(1)
    others = (unit @ unit.transpose(1, 2)) * (place != place.transpose(1, 2))
    return 4 * others.amax(-1, keepdim=True) - 2
