"""A task's loss. A target is what the answer should be: each class's probability, or a number."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from depthc.runtime.tasks import Regressor
from depthc.runtime.tasks.rows import RowTask


@dataclass(frozen=True)
class Objective:
    task: RowTask
    temperature: float = 1  # Above 1, how sure a target is counts for more. Not for regressions.

    def targets(self, logits: Tensor) -> Tensor:
        """What teaches a model to give these logits."""
        if isinstance(self.task, Regressor):
            return logits
        logits = logits / self.temperature
        return logits.sigmoid() if self.task.multi_label else logits.softmax(-1)

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """One for each row."""
        if isinstance(self.task, Regressor):
            return (logits - targets).square().sum(1)
        logits = logits / self.temperature
        if self.task.multi_label:
            terms = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
            return terms.sum(1)
        return functional.cross_entropy(logits, targets, reduction="none")

    def centred(self, logits: Tensor) -> Tensor:
        """The logits without the shift that a softmax ignores."""
        is_softmax = not (isinstance(self.task, Regressor) or self.task.multi_label)
        return logits - logits.mean(1, keepdim=True) if is_softmax else logits
