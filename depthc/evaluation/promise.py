"""A promise about quality, and the statistical test of it.

Answers are bools shaped [rows, classes], as `Classifier.decide` gives them.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

from depthc.runtime.classifier import Classifier

_BOOTSTRAP_DRAWS = 20_000
# A class may change this many times as often as the rows at large before it counts as lost.
_CLASS_ALLOWANCE = 2
_CLASS_SIGNIFICANCE = 0.05


@dataclass(frozen=True)
class Reference:
    """What a candidate's answers are held against."""

    classifier: Classifier
    original: np.ndarray
    truth: np.ndarray | None = None

    @property
    def metric_name(self) -> str:
        return "micro_f1" if self.classifier.multi_label else "accuracy"

    def changed(self, answers: np.ndarray) -> np.ndarray:
        """For each row, whether its label, or any of its labels, differs from the original's."""
        return (answers != self.original).any(axis=1)

    def metric_terms(self, answers: np.ndarray) -> np.ndarray:
        """[rows, 2]. The ratio of their sums is micro-F1, which with one label is accuracy."""
        assert self.truth is not None
        return np.stack([2 * (answers & self.truth).sum(1), answers.sum(1) + self.truth.sum(1)], 1)

    def class_changes(self, answers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each class, the rows that lost it, and the rows that the original gave it."""
        return (self.original & ~answers).sum(0), self.original.sum(0)

    def measure(self, answers: np.ndarray) -> dict[str, Any]:
        lost, sizes = (counts.tolist() for counts in self.class_changes(answers))
        found: dict[str, Any] = {
            "rows": len(answers),
            "agreement": 1 - float(self.changed(answers).mean()),
            "classes": [
                {"label": label, "rows": size, "agreement": 1 - gone / size if size else None}
                for label, gone, size in zip(self.classifier.labels, lost, sizes, strict=True)
            ],
        }
        if self.truth is not None:
            ours, theirs = (_ratio(self.metric_terms(a).sum(0)) for a in (answers, self.original))
            found |= {"metric": self.metric_name, "score": float(ours)}
            found |= {"original_score": float(theirs), "drop": float(theirs - ours)}
        return found


@dataclass(frozen=True)
class Promise:
    """A floor on agreement with the original, or else a cap on the metric's fall."""

    min_agreement: float | None
    max_drop: float | None
    confidence: float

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
            claim = f"at most {100 * self.allowance:g} points lost"
        return f"{claim}, at {100 * self.confidence:g}% confidence"

    def worst_loss(self, reference: Reference, answers: np.ndarray) -> float:
        """An upper confidence bound on the share of changed answers, or on the drop."""
        if self.min_agreement is None:
            return float(np.quantile(_bootstrap_drops(reference, answers), self.confidence))
        changes = int(reference.changed(answers).sum())
        return _binomial_bound(changes, len(answers), self.confidence)

    def failure(self, reference: Reference, answers: np.ndarray) -> str | None:
        """Why these answers do not prove the promise; None if they do."""
        loss = self.worst_loss(reference, answers)
        if loss > self.allowance:
            return f"the loss could be {loss:.2%}, and {self.allowance:.2%} is allowed"
        lost, sizes = reference.class_changes(answers)
        usual = max(self.allowance, float(reference.changed(answers).mean()))
        chance = stats.binom.sf(lost - 1, sizes, min(1.0, _CLASS_ALLOWANCE * usual))
        if chance.min() < _CLASS_SIGNIFICANCE / max(1, int(np.count_nonzero(sizes))):
            worst = int(chance.argmin())
            label = reference.classifier.labels[worst]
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
    terms = np.hstack([reference.metric_terms(reference.original), reference.metric_terms(answers)])
    kinds, counts = np.unique(np.vstack([terms, [2, 2, 0, 2]]), axis=0, return_counts=True)
    sums = np.random.default_rng(0).dirichlet(counts, _BOOTSTRAP_DRAWS) @ kinds
    return _ratio(sums[:, :2]) - _ratio(sums[:, 2:])


def _ratio(sums: np.ndarray) -> np.ndarray:
    return sums[..., 0] / np.maximum(sums[..., 1], 1e-12)
