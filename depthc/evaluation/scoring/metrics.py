"""Metrics, with those of GLUE's tasks.

Most are functions of sums over rows, so that a bootstrap can reweigh the rows with one product.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from scipy import stats

# Equal rows share a weight. Where all rows differ, as in a regression, there are fewer draws.
_BOOTSTRAP_WEIGHTS, BOOTSTRAP_DRAWS = 4_000_000, (1_000, 20_000)


class Metric(Protocol):
    def __call__(self, answers: np.ndarray, truth: np.ndarray) -> float: ...

    def drops(self, original: np.ndarray, answers: np.ndarray, truth: np.ndarray) -> np.ndarray:
        """Its fall from the original's answers, in each draw of a paired Bayesian bootstrap."""


@dataclass(frozen=True)
class OfSums:
    terms: Callable[[np.ndarray, np.ndarray], np.ndarray]  # (answers, truth) -> [rows, terms]
    of_sums: Callable[[np.ndarray], np.ndarray]  # [..., terms] -> [...]

    def __call__(self, answers: np.ndarray, truth: np.ndarray) -> float:
        return float(self.of_sums(self.terms(answers, truth).sum(0)))

    def drops(self, original: np.ndarray, answers: np.ndarray, truth: np.ndarray) -> np.ndarray:
        terms = np.hstack([self.terms(side, truth) for side in (original, answers)])
        kinds, counts = np.unique(terms, axis=0, return_counts=True)
        draws = int(np.clip(_BOOTSTRAP_WEIGHTS // len(kinds), *BOOTSTRAP_DRAWS))
        theirs, ours = np.split(
            np.random.default_rng(0).dirichlet(counts, draws) @ kinds, 2, axis=1
        )
        return self.of_sums(theirs) - self.of_sums(ours)


def by_row(terms: Callable[[Any, Any], Any], of_sums: Any = None) -> OfSums:
    """From one row's terms. By default they are a numerator and a denominator."""
    return OfSums(lambda *sides: np.array(list(map(terms, *sides)), float), of_sums or _ratio)


def _overlap_terms(answers: np.ndarray, truth: np.ndarray) -> np.ndarray:
    return np.stack([2 * (answers & truth).sum(1), answers.sum(1) + truth.sum(1)], axis=1)


def _ratio(sums: np.ndarray) -> np.ndarray:
    part, whole = sums[..., 0], sums[..., 1]  # Inside the call, they take mypy minutes.
    return part / np.maximum(whole, 1e-12)


def _moments(answers: np.ndarray, truth: np.ndarray) -> np.ndarray:
    x, y = answers.astype(float), truth.astype(float)
    products = [(a * b).sum(1) for a, b in ((x, y), (x, x), (y, y))]
    return np.column_stack([np.ones(len(x)), *products, x, y])


def _correlation(sums: np.ndarray) -> np.ndarray:
    """Pearson's for numbers. For one-hot classes the same formula is Matthews's."""
    means = sums[..., 1:] / sums[..., :1]
    x, y = np.split(means[..., 3:], 2, axis=-1)
    pairs = enumerate(((x, y), (x, x), (y, y)))
    xy, xx, yy = (means[..., index] - (a * b).sum(-1) for index, (a, b) in pairs)
    varies = np.minimum(xx, yy) > 1e-12
    return np.where(varies, xy / np.sqrt(np.where(varies, xx * yy, 1)), 0)


METRICS = {
    "accuracy": OfSums(_overlap_terms, _ratio),
    "micro_f1": OfSums(_overlap_terms, _ratio),
    "f1": OfSums(lambda answers, truth: _overlap_terms(answers[:, 1:], truth[:, 1:]), _ratio),
    "matthews": OfSums(_moments, _correlation),
    "pearson": OfSums(_moments, _correlation),
    "spearman": OfSums(
        lambda *columns: _moments(*(stats.rankdata(c, axis=0) for c in columns)), _correlation
    ),
}
