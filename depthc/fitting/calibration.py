"""How far an exit can be trusted, from rows that trained no head."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from depthc.evaluation.scoring import scoring_of
from depthc.fitting.thresholds import ExitEvidence
from depthc.policies.gates import DistanceFrom, LabelMargin, Margin
from depthc.policies.heads import TokenHead
from depthc.runtime.tasks import Regressor
from depthc.runtime.tasks.rows import RowTask
from depthc.training.objective import Objective

_MOST_CLASS_WEIGHT = 10


def exit_gate(task: RowTask, original: Tensor) -> nn.Module:
    """What scores an answer. A regression has no margin, but is surest at its extremes."""
    if isinstance(task, Regressor):
        return DistanceFrom(float(original.median()))
    return LabelMargin() if task.multi_label else Margin()


def rarity(task: RowTask, original: Tensor) -> Callable[[Tensor], Tensor]:
    """From a batch's logits to how much rarer than average each row's rarest class is."""
    if isinstance(task, Regressor):
        return lambda logits: torch.ones(len(logits))
    counts = task.decide(original.numpy()).sum(0) + 1
    by_class = np.clip(counts.mean() / counts, 1, _MOST_CLASS_WEIGHT).astype(np.float32)
    return lambda logits: torch.from_numpy(
        (task.decide(logits.numpy()) * by_class).max(1).clip(min=1)
    )


@dataclass(frozen=True)
class Calibration:
    task: RowTask
    original: Tensor  # The original's logits for the calibration rows.
    gate: nn.Module
    rarity: Callable[[Tensor], Tensor]

    def evidence(self, heads: Sequence[TokenHead], logits: Sequence[Tensor]) -> ExitEvidence:
        """Calibrates the heads, in place."""
        logits = [self._calibrate(*pair) for pair in zip(heads, logits, strict=True)]
        margins = torch.stack([self.gate(answers) for answers in logits])
        risks = torch.stack([self.risks(answers) for answers in logits])
        return ExitEvidence(margins.numpy(), risks.numpy())

    def _calibrate(self, head: TokenHead, logits: Tensor) -> Tensor:
        """Scale and shift the head's logits, so that its probabilities match the original's."""
        objective = Objective(self.task)
        targets = objective.targets(self.original)

        def loss(change: Tensor) -> Tensor:
            calibrated = logits * change[0].exp() + change[1:]
            prior = change.square().sum() / len(logits)
            return objective.loss(calibrated, targets).mean() + prior

        change = _minimise(loss, 1 + logits.shape[1])
        head.rescale(math.exp(change[0]), change[1:])
        return logits * change[0].exp() + change[1:]

    def risks(self, logits: Tensor) -> Tensor:
        """The chance of a changed answer, as a logistic curve in the margin.

        A smooth curve lets thresholds be set where few rows change. Rare classes count for more.
        """
        margins = self.gate(logits)
        theirs, ours = (self.task.decide(side.numpy()) for side in (self.original, logits))
        differs = torch.from_numpy(scoring_of(self.task).changed(theirs, ours))
        weights = torch.where(differs, self.rarity(self.original), 1.0)
        # Two made-up rows keep the curve finite when no answer changes: a tie is a coin toss.
        x = torch.cat([margins, torch.zeros(2)]) / margins.mean().clamp(min=1e-6)
        y = torch.cat([differs.float(), torch.tensor([0.0, 1.0])])
        weights = torch.cat([weights, torch.ones(2)])

        def loss(line: Tensor) -> Tensor:
            fit = functional.binary_cross_entropy_with_logits(line[0] * x + line[1], y, weights)
            return fit + 0.01 * line[0] ** 2 / len(x)

        slope, offset = _minimise(loss, 2)
        return torch.sigmoid(slope * x[:-2] + offset)


@torch.enable_grad()
def _minimise(loss: Callable[[Tensor], Tensor], size: int) -> Tensor:
    point = torch.zeros(size, requires_grad=True)
    optimizer = torch.optim.LBFGS([point], max_iter=50, line_search_fn="strong_wolfe")

    def step() -> Tensor:
        optimizer.zero_grad()
        value = loss(point)
        value.backward()
        return value.detach()

    optimizer.step(step)
    return point.detach()
