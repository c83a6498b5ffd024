"""A promise about quality, and the statistical test of it. Answers are a Scoring's."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import stats

from depthc.evaluation.scoring import Scoring, scoring_of
from depthc.evaluation.scoring.base import objects
from depthc.evaluation.scoring.metrics import Metric
from depthc.runtime.tasks import Task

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

    @cached_property
    def scoring(self) -> Scoring:
        return scoring_of(self.task)

    def changed(self, answers: np.ndarray) -> np.ndarray:
        return self.scoring.changed(self.original, answers)

    def class_changes(self, answers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.scoring.class_changes(self.original, answers)

    def measure(self, answers: np.ndarray) -> dict[str, Any]:
        lost, sizes = (counts.tolist() for counts in self.class_changes(answers))
        found: dict[str, Any] = {
            "rows": len(answers),
            "agreement": 1 - float(self.changed(answers).mean()),
            "agreement_means": self.scoring.agreement,
            "classes": [
                {"label": label, "rows": size, "agreement": 1 - gone / size if size else None}
                for label, gone, size in zip(self.scoring.classes, lost, sizes, strict=True)
            ],
        }
        if self.truth is not None:
            ours, theirs = self._scores(answers), self._original_scores
            name = self.scoring.metric_name(self.metric)
            found |= {"metric": name, "score": ours[name], "original_score": theirs[name]}
            found |= {"drop": theirs[name] - ours[name], "scores": ours, "original_scores": theirs}
        return found

    def intervals(self, answers: np.ndarray) -> dict[str, list[float]]:
        """At 95%: exact for agreement, and from a paired bootstrap for the drop."""
        same = stats.binomtest(int((~self.changed(answers)).sum()), len(answers))
        found = {"agreement_interval": list(map(float, same.proportion_ci()))}
        if self.truth is not None:
            drops = self._metric.drops(self.original, answers, self.truth)
            found["drop_interval"] = np.quantile(drops, [0.025, 0.975]).tolist()
        return found

    def cautious_drops(self, answers: np.ndarray) -> np.ndarray:
        """The bootstrap's draws, with one row added that only the original gets right.

        Without that row, a few rows with no change would prove any promise. With it, and where
        changes only ever lose, the bound equals the exact binomial one.
        """
        assert self.truth is not None
        label, right, wrong = self.scoring.extremes(self.truth)
        sides = (self.original, right), (answers, wrong), (self.truth, label)
        longer = (
            objects([*s, row]) if s.dtype == object else np.vstack([s, row]) for s, row in sides
        )
        return self._metric.drops(*longer)

    @property
    def _metric(self) -> Metric:
        return self.scoring.metrics[self.scoring.metric_name(self.metric)]

    @cached_property
    def _original_scores(self) -> dict[str, float]:
        return self._scores(self.original)

    def _scores(self, answers: np.ndarray) -> dict[str, float]:
        assert self.truth is not None
        return {name: metric(answers, self.truth) for name, metric in self.scoring.metrics.items()}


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
            points = "point" if self.allowance == 0.01 else "points"
            points += f" of {self.metric}" if self.metric else ""
            claim = f"at most {100 * self.allowance:g} {points} lost"
        return f"{claim}, at {100 * self.confidence:g}% confidence"

    def worst_loss(self, reference: Reference, answers: np.ndarray) -> float:
        """An upper confidence bound on the share of changed answers, or on the drop."""
        if self.min_agreement is None:
            return float(np.quantile(reference.cautious_drops(answers), self.confidence))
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
            label = reference.scoring.classes[worst]
            return f"the class {label!r} lost {lost[worst]} of its {sizes[worst]} rows"
        return None

    def verdict(self, reference: Reference, answers: np.ndarray) -> str:
        """On new data: "held", "broken" beyond what chance explains, or "unclear"."""
        if self.min_agreement is not None:
            changes, rows = int(reference.changed(answers).sum()), len(answers)
            loss, least = changes / rows, 1 - _binomial_bound(rows - changes, rows, 0.95)
        elif reference.truth is not None:
            loss = reference.measure(answers)["drop"]
            least = float(np.quantile(reference.cautious_drops(answers), 0.05))
        else:
            return "unclear"
        return self.judged(loss, least)

    def judged(self, loss: float, least: float) -> str:
        """From the loss that was seen, and the least that it could truly be."""
        loss = round(loss, 12)  # So that exactly the allowance is within it.
        return (
            "held" if loss <= self.allowance else "broken" if least > self.allowance else "unclear"
        )


def _binomial_bound(events: int, rows: int, confidence: float) -> float:
    """The exact (Clopper-Pearson) upper bound on a rate."""
    return 1.0 if events == rows else float(stats.beta.ppf(confidence, events + 1, rows - events))
