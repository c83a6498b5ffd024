"""What a model's output means, and when two answers count as the same."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from depthc.runtime.classifier import Classifier
from depthc.runtime.manifest import Manifest

# Two numbers agree within this many standard deviations of the original's answers.
REGRESSION_TOLERANCE = 0.25


@dataclass(frozen=True)
class Regressor:
    """A model that answers with one number. It stands wherever a Classifier does."""

    labels: list[str] = field(default_factory=list)
    multi_label: bool = False

    def decide(self, logits: np.ndarray) -> np.ndarray:
        return logits


Task = Classifier | Regressor


def task_of(manifest: Manifest) -> Task | None:
    return Regressor() if manifest.regression else manifest.classifier


def changed(task: Task, original: np.ndarray, answers: np.ndarray) -> np.ndarray:
    """For each row, whether its answer, as `decide` gives it, differs from the original's."""
    if isinstance(task, Regressor):
        return ~(np.abs(answers - original) <= REGRESSION_TOLERANCE * original.std()).all(axis=1)
    return (answers != original).any(axis=1)
