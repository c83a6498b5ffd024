"""Similar tokens share one trip through a span, and each gets its group's result at the end."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from depthc.compiler import ops
from depthc.compiler.fixed import (
    WHOLE,
    FixedRouting,
    Routed,
    in_slots,
    outranked_by,
    places_of,
    ranks_of,
    share_of,
)
from depthc.compiler.graphs import dims
from depthc.compiler.opening import tokens_at
from depthc.compiler.piece import HIDDEN, MASK
from depthc.compiler.weighing import SIZES, WeighedBlock

_FIRST = 1e4  # As the loss of merging the first token: beyond any other's, and within fp16.


class Merge(FixedRouting):
    """After each block's attention, `shares` of a row's tokens are left, besides its first.

    At a `focus` of 1, a token matters as much as the first one attends to it. That suits a head
    which reads the first token alone. At 0 it matters as much as its group is large.
    """

    def __init__(
        self,
        span: Sequence[ops.Block],
        inputs: Mapping[str, fx.Node],
        shares: Sequence[int],
        focus: Sequence[float],
    ) -> None:
        super().__init__(span, inputs)
        self.span = nn.ModuleList(
            WeighedBlock(block.piece, own) for block, own in zip(span, focus, strict=True)
        )
        self.shares = shares

    def keeping_all(self) -> Merge:
        """It shares this one's weights."""
        whole = copy.copy(self)
        whole.shares = [WHOLE] * len(self.shares)
        return whole

    def route(self, given: Mapping[str, Tensor]) -> Routed:
        real = given[MASK]
        now, others = {**given, SIZES: real.float()}, real.sum(1, keepdim=True) - 1
        groups = origins = places = real * 0 + torch.arange(real.shape[1], device=real.device)
        depths, before, filled = real * 0, WHOLE, []
        block: Any
        for block, share in zip(self.span, self.shares, strict=True):
            now[HIDDEN], weights = block.attend(now)
            if share < before:
                slots = 1 + share_of(real.shape[1] - 1, share)
                ranks, hosts = _choose(now, weights, share * others)
                picked = places_of(ranks, slots)
                now = self.sides_at(now, picked) | _merged(now, in_slots(hosts, slots))
                filled.append(now[SIZES] > 0)
                groups, origins = hosts.gather(1, groups), origins.gather(1, picked)
            now[HIDDEN], before = block.finish(now), share
            depths = depths + real * (origins.gather(1, groups) == places)
        return Routed(tokens_at(now[HIDDEN], groups), depths, filled)

    def sides_at(self, given: Mapping[str, Tensor], picked: Tensor) -> dict[str, Tensor]:
        """A group has the masks and the position of the token that leads it."""
        length, sides = dims(self.inputs[HIDDEN])[1], {}
        for name in (name for name in self.inputs if name != HIDDEN):
            side = given[name]
            for axis in (a for a, size in enumerate(dims(self.inputs[name])) if size == length):
                shape = [picked.shape[0], *side.shape[1:]]
                side, shape[axis] = side.expand(shape), picked.shape[1]
                along = [size if a in (0, axis) else 1 for a, size in enumerate(shape)]
                side = side.gather(axis, picked.reshape(along).expand(shape))
            sides[name] = side
        return sides


def _choose(now: Mapping[str, Tensor], weights: Tensor, quota: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's rank, and the rank of the one that will stand for it.

    Merging a token loses its weight times its distance from the nearest weightier one. Those that
    would lose the most are kept, and the others join whichever of them is nearest.
    """
    hidden, real = now[HIDDEN].detach(), now[SIZES] > 0
    unit = hidden * _inverse_norm(hidden)
    likeness = unit @ unit.transpose(1, 2)
    later = real & (real.float().cumsum(1) > 1)
    nearest = torch.where(outranked_by(weights, later), likeness, -1).amax(2)
    losses = torch.where(later, (1 - nearest) * weights, _FIRST)
    ranks = ranks_of(outranked_by(losses, real), real)
    kept = real & ((ranks - 1) * WHOLE < quota)
    hosts = torch.where((kept & later).unsqueeze(1), likeness, -2).argmax(2)
    return ranks, torch.where(kept, ranks, ranks.gather(1, hosts)) * real


def _merged(now: Mapping[str, Tensor], members: Tensor) -> dict[str, Tensor]:
    """Each group's mean. That is shorter than its members are, so it gets their mean length."""
    hidden, members = now[HIDDEN], members * now[SIZES].unsqueeze(1)
    sizes = members.sum(2, keepdim=True)
    parts = members / sizes.clamp(min=1)
    mean, length = parts @ hidden, parts @ (1 / _inverse_norm(hidden))
    return {
        HIDDEN: (mean * (length * _inverse_norm(mean))).to(hidden.dtype),
        SIZES: sizes.squeeze(2),
    }


def _inverse_norm(tokens: Tensor) -> Tensor:
    return (tokens.pow(2).sum(2, keepdim=True) + 1e-6).rsqrt()
