"""A promise about quality, and the statistical test of it.

Answers are as a task's `decide` gives them: bools shaped [rows, classes], or numbers [rows, 1].
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

from depthc.evaluation.metrics import METRICS, choose_metric, metrics_of
from depthc.evaluation.tasks import Regressor, Task, changed

# Equal rows share a weight. Where all rows differ, as in a regression, there are fewer draws.
_BOOTSTRAP_WEIGHTS, _BOOTSTRAP_DRAWS = 4_000_000, (1_000, 20_000)
# A class may change this many times as often as the rows at large before it counts as lost.
_CLASS_ALLOWANCE = 2
_CLASS_SIGNIFICANCE = 0.05


@dataclass(frozen=True)
class Reference:
    """What a candidate's answers are held against."""

    task: Task
    original: np.ndarray
    truth: np.ndarray | None = None
    metric: str | None = None  # By default, the task's usual one.

    def changed(self, answers: np.ndarray) -> np.ndarray:
        return changed(self.task, self.original, answers)

    def class_changes(self, answers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each class, the rows that lost it, and the rows that the original gave it."""
        if isinstance(self.task, Regressor):
            return np.zeros(0, int), np.zeros(0, int)
        return (self.original & ~answers).sum(0), self.original.sum(0)

    def measure(self, answers: np.ndarray) -> dict[str, Any]:
        lost, sizes = (counts.tolist() for counts in self.class_changes(answers))
        found: dict[str, Any] = {
            "rows": len(answers),
            "agreement": 1 - float(self.changed(answers).mean()),
            "classes": [
                {"label": label, "rows": size, "agreement": 1 - gone / size if size else None}
                for label, gone, size in zip(self.task.labels, lost, sizes, strict=True)
            ],
        }
        if self.truth is not None:
            ours, theirs = (
                {name: METRICS[name](side, self.truth) for name in metrics_of(self.task)}
                for side in (answers, self.original)
            )
            name = choose_metric(self.task, self.metric)
            found |= {"metric": name, "score": ours[name], "original_score": theirs[name]}
            found |= {"drop": theirs[name] - ours[name], "scores": ours, "original_scores": theirs}
        return found


@dataclass(frozen=True)
class Promise:
    """A floor on agreement with the original, or else a cap on the metric's fall."""

    min_agreement: float | None
    max_drop: float | None
    confidence: float
    metric: str | None = None

    @property
    def allowance(self) -> float:
        return self.max_drop or round(1 - (self.min_agreement or 0), 12)

    @property
    def rows_needed(self) -> int:
        """The fewest rows that can pass, which they do only if no answer changes."""
        return math.ceil(math.log1p(-self.confidence) / math.log1p(-self.allowance))

    def __str__(self) -> str:
        if self.min_agreement is not None:
            claim = f"at least {100 * self.min_agreement:g}% agreement with the original"
        else:
            points = f"points of {self.metric}" if self.metric else "points"
            claim = f"at most {100 * self.allowance:g} {points} lost"
        return f"{claim}, at {100 * self.confidence:g}% confidence"

    def worst_loss(self, reference: Reference, answers: np.ndarray) -> float:
        """An upper confidence bound on the share of changed answers, or on the drop."""
        if self.min_agreement is None:
            return float(np.quantile(_bootstrap_drops(reference, answers), self.confidence))
        changes = int(reference.changed(answers).sum())
        return _binomial_bound(changes, len(answers), self.confidence)

    def excess(self, worst_loss: float) -> str | None:
        if worst_loss <= self.allowance:
            return None
        return f"the loss could be {worst_loss:.2%}, and {self.allowance:.2%} is allowed"

    def failure(self, reference: Reference, answers: np.ndarray) -> str | None:
        """Why these answers do not prove the promise; None if they do."""
        if excess := self.excess(self.worst_loss(reference, answers)):
            return excess
        lost, sizes = reference.class_changes(answers)
        usual = max(self.allowance, float(reference.changed(answers).mean()))
        chance = stats.binom.sf(lost - 1, sizes, min(1.0, _CLASS_ALLOWANCE * usual))
        if chance.min(initial=1) < _CLASS_SIGNIFICANCE / max(1, int(np.count_nonzero(sizes))):
            worst = int(chance.argmin())
            label = reference.task.labels[worst]
            return f"the class {label!r} lost {lost[worst]} of its {sizes[worst]} rows"
        return None

    def verdict(self, reference: Reference, answers: np.ndarray) -> str:
        """On new data: "held", "broken" beyond what chance explains, or "unclear"."""
        if self.min_agreement is not None:
            changes, rows = int(reference.changed(answers).sum()), len(answers)
            loss, least = changes / rows, 1 - _binomial_bound(rows - changes, rows, 0.95)
        elif reference.truth is not None:
            loss = reference.measure(answers)["drop"]
            least = float(np.quantile(_bootstrap_drops(reference, answers), 0.05))
        else:
            return "unclear"
        loss = round(loss, 12)  # So that exactly the allowance is within it.
        return (
            "held" if loss <= self.allowance else "broken" if least > self.allowance else "unclear"
        )


def _binomial_bound(events: int, rows: int, confidence: float) -> float:
    """The exact (Clopper-Pearson) upper bound on a rate."""
    return 1.0 if events == rows else float(stats.beta.ppf(confidence, events + 1, rows - events))


def _bootstrap_drops(reference: Reference, answers: np.ndarray) -> np.ndarray:
    """A paired Bayesian bootstrap, with one row added that only the original gets right.

    Without that row, a few rows with no change would prove any promise. With it, and where
    changes only ever lose, the bound equals the exact binomial one.
    """
    assert reference.truth is not None
    metric, truth = METRICS[choose_metric(reference.task, reference.metric)], reference.truth
    if isinstance(reference.task, Regressor):
        right, wrong = truth.max(0), truth.mean(0)
    else:
        right = np.arange(truth.shape[1]) == truth.shape[1] - 1
        wrong = ~right if truth.shape[1] == 1 else right[::-1]
    sides = [np.vstack([reference.original, right]), np.vstack([answers, wrong])]
    terms = np.hstack([metric.terms(side, np.vstack([truth, right])) for side in sides])
    kinds, counts = np.unique(terms, axis=0, return_counts=True)
    draws = int(np.clip(_BOOTSTRAP_WEIGHTS // len(kinds), *_BOOTSTRAP_DRAWS))
    theirs, ours = np.split(np.random.default_rng(0).dirichlet(counts, draws) @ kinds, 2, axis=1)
    return metric.of_sums(theirs) - metric.of_sums(ours)
