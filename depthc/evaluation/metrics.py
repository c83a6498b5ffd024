"""The metrics of GLUE's tasks.

Each is a function of sums over rows, so that a bootstrap can reweigh the rows with one product.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import stats

from depthc.errors import PolicyError
from depthc.evaluation.tasks import Regressor, Task


@dataclass(frozen=True)
class Metric:
    terms: Callable[[np.ndarray, np.ndarray], np.ndarray]  # (answers, truth) -> [rows, terms]
    of_sums: Callable[[np.ndarray], np.ndarray]  # [..., terms] -> [...]

    def __call__(self, answers: np.ndarray, truth: np.ndarray) -> float:
        return float(self.of_sums(self.terms(answers, truth).sum(0)))


def metrics_of(task: Task) -> list[str]:
    """The metrics that suit a task. The first is its default."""
    if isinstance(task, Regressor):
        return ["pearson", "spearman"]
    if task.multi_label:
        return ["micro_f1"]
    return ["accuracy", "f1", "matthews"] if len(task.labels) == 2 else ["accuracy", "matthews"]


def choose_metric(task: Task, name: str | None) -> str:
    names = metrics_of(task)
    if name is not None and name not in names:
        raise PolicyError(f"The metric {name!r} does not suit this model; expected one of {names}.")
    return name or names[0]


def _overlap_terms(answers: np.ndarray, truth: np.ndarray) -> np.ndarray:
    return np.stack([2 * (answers & truth).sum(1), answers.sum(1) + truth.sum(1)], axis=1)


def _ratio(sums: np.ndarray) -> np.ndarray:
    return sums[..., 0] / np.maximum(sums[..., 1], 1e-12)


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
    "accuracy": Metric(_overlap_terms, _ratio),
    "micro_f1": Metric(_overlap_terms, _ratio),
    "f1": Metric(lambda answers, truth: _overlap_terms(answers[:, 1:], truth[:, 1:]), _ratio),
    "matthews": Metric(_moments, _correlation),
    "pearson": Metric(_moments, _correlation),
    "spearman": Metric(
        lambda *columns: _moments(*(stats.rankdata(c, axis=0) for c in columns)), _correlation
    ),
}
