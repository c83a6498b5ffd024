"""What pushes gates to close: λ times the work that a row does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

# With a target, λ is this times the excess of work over it.
_GAIN = 2.0
# The target falls from all of the work to its value over this share of the steps.
_DESCENT = 0.4
# How far, in logits, an excess of 1 would lower the gates' biases over a whole run.
_BIAS_TRAVEL = 60.0

_SHUT = 0.01
_LEAST_SHUT_STEPS, _SHUT_SHARE = 20, 0.15


@dataclass(frozen=True)
class Work:
    """A row's work as a share of the dense model's: `fixed`, plus a price for each gated turn."""

    fixed: float
    prices: Mapping[int, float]  # By the gated op's place in the body.

    def of(self, turns: Mapping[int, Tensor]) -> Tensor:
        return self.fixed + sum(self.prices[place] * count for place, count in turns.items())  # type: ignore[return-value]


class Pressure(nn.Module):
    """A fixed λ, or one that follows the gap to a target.

    λ comes from the last step's figures, so the loss stays a sum over rows, and it does not
    matter how a batch is divided among processes.
    """

    weight: Tensor
    shut_steps: Tensor

    def __init__(
        self, work: Work, penalty: float | None, target: float | None, descends: bool = True
    ) -> None:
        super().__init__()
        self.descends = descends
        self.work = work
        self.target = target
        self.penalty = penalty
        self.register_buffer("weight", torch.tensor(0.0))
        self.register_buffer("shut_steps", torch.tensor(0))

    def forward(self, work: Tensor) -> Tensor:
        return (self.weight.clone() if self.penalty is None else self.penalty) * work

    @torch.no_grad()
    def update(
        self, work: float, opened: float, step: int, steps: int, biases: Sequence[Tensor]
    ) -> None:
        """`work` and `opened`, the share of decisions to run, are means over a step's rows."""
        self.shut_steps.copy_((self.shut_steps + 1) * (opened < _SHUT))
        if self.target is None:
            return
        above = max(0, 1 - step / (_DESCENT * steps)) * self.descends
        excess = work - self.target - above * (1 - self.target)
        self.weight.fill_(_GAIN * excess)
        # λ alone needs a standing excess, and more steps than a short run has. This removes both.
        for bias in biases:
            bias -= excess * min(1.0, _BIAS_TRAVEL / steps) * min(1.0, 2 * (1 - step / steps))

    def collapsed(self, steps: int) -> bool:
        """Whether the gates have all been shut for longer than they take to swing back."""
        return int(self.shut_steps) >= max(_LEAST_SHUT_STEPS, _SHUT_SHARE * steps)
