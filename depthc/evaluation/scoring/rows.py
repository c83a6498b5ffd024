"""Scoring for classes, numbers, rankings and embeddings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from depthc.evaluation.data import Example
from depthc.evaluation.scoring.base import Scoring, objects
from depthc.evaluation.scoring.labels import read_classes, read_number
from depthc.evaluation.scoring.metrics import METRICS, Metric, by_row
from depthc.runtime.rows import Row, regroup
from depthc.runtime.tasks.rows import cosine

REGRESSION_TOLERANCE = 0.25  # In standard deviations of the original's answers.
_LEAST_COSINE = 0.95
_RANKS = 10


class Classes(Scoring):
    """An answer is a bool for each class."""

    agreement = "they have the same label, or the same set of labels"

    @property
    def metrics(self) -> Mapping[str, Metric]:
        names = ["accuracy", *["f1"] * (len(self.task.labels) == 2), "matthews"]
        return {name: METRICS[name] for name in (["micro_f1"] if self.task.multi_label else names)}

    @property
    def classes(self) -> list[str]:
        return self.task.labels

    def answers(self, rows: Sequence[Row], readings: Any) -> np.ndarray:
        return self.task.decide(np.asarray(readings))

    def changed(self, original: np.ndarray, answers: np.ndarray) -> np.ndarray:
        return (answers != original).any(axis=1)

    def class_changes(self, original: np.ndarray, answers: np.ndarray) -> tuple[Any, Any]:
        return (original & ~answers).sum(0), original.sum(0)

    def truth(self, examples: Sequence[Example]) -> np.ndarray:
        return read_classes(examples, self.task)

    def extremes(self, truth: np.ndarray) -> tuple[Any, Any, Any]:
        right = np.arange(truth.shape[1]) == truth.shape[1] - 1
        return right, right, ~right if truth.shape[1] == 1 else right[::-1]

    def shown(self, answer: Any) -> str:
        return "; ".join(self.task.labels[index] for index in np.flatnonzero(answer))


class Numbers(Scoring):
    agreement = "they are within a quarter of the standard deviation of the original's answers"

    @property
    def metrics(self) -> Mapping[str, Metric]:
        return {name: METRICS[name] for name in ("pearson", "spearman")}

    def answers(self, rows: Sequence[Row], readings: Any) -> np.ndarray:
        return np.asarray(readings)

    def changed(self, original: np.ndarray, answers: np.ndarray) -> np.ndarray:
        return ~(np.abs(answers - original) <= REGRESSION_TOLERANCE * original.std()).all(axis=1)

    def truth(self, examples: Sequence[Example]) -> np.ndarray:
        return np.array([[read_number(example)] for example in examples], np.float32)

    def extremes(self, truth: np.ndarray) -> tuple[Any, Any, Any]:
        return truth.max(0), truth.max(0), truth.mean(0)

    def shown(self, answer: Any) -> str:
        return f"{answer[0]:.3g}"


class Similarities(Numbers):
    """An answer is the cosine of a pair's embeddings."""

    @property
    def metrics(self) -> Mapping[str, Metric]:
        return {name: METRICS[name] for name in ("spearman", "pearson")}

    def answers(self, rows: Sequence[Row], readings: Any) -> np.ndarray:
        return cosine(np.asarray(readings[::2]), np.asarray(readings[1::2]))[:, None]

    def extremes(self, truth: np.ndarray) -> tuple[Any, Any, Any]:
        return truth.max(0), [1], [0.5]  # Cosines are not on the labels' scale.


class Vectors(Scoring):
    agreement = f"the cosine between the embeddings is at least {_LEAST_COSINE}"

    def answers(self, rows: Sequence[Row], readings: Any) -> np.ndarray:
        return np.asarray(readings)

    def changed(self, original: np.ndarray, answers: np.ndarray) -> np.ndarray:
        return ~(cosine(original, answers) >= _LEAST_COSINE)

    def distance(self, original: np.ndarray, answers: np.ndarray) -> float:
        return float(1 - cosine(original, answers).mean())

    def shown(self, answer: Any) -> str:
        return np.array2string(answer, precision=2, threshold=4, edgeitems=2)


class Rankings(Scoring):
    """An answer is the passages' order. A label is the right one's index, or a grade for each."""

    agreement = "they rank the same passage first"

    @property
    def metrics(self) -> Mapping[str, Metric]:
        return {"mrr": by_row(_reciprocal_rank), "ndcg": by_row(_discounted_gain)}

    def answers(self, rows: Sequence[Row], readings: Any) -> np.ndarray:
        return objects(self.task.describe(own)["order"] for own in regroup(rows, readings))

    def differ(self, original: Any, answer: Any) -> bool:
        return original[0] != answer[0]

    def label(self, example: Example) -> Any:
        grades, count = np.array(example.label, float), len(example.input[1])
        if grades.ndim == 0:
            grades = (np.arange(count) == grades).astype(float)
        if grades.shape != (count,) or not (grades.min() >= 0 and grades.max() > 0):
            raise ValueError(
                f"expected the index of one of the {count} passages, or a grade for each with one "
                f"above 0; found {example.label!s:.60}"
            )
        return grades

    def extremes(self, truth: np.ndarray) -> tuple[Any, Any, Any]:
        order = list(range(_RANKS + 1))
        return np.array(order) == 0, order, order[::-1]

    def shown(self, answer: Any) -> str:
        return f"passage {answer[0]}"


def _reciprocal_rank(order: list[int], grades: np.ndarray) -> tuple[float, int]:
    ranks = np.flatnonzero(grades[order[:_RANKS]])
    return 1 / (1 + ranks[0]) if len(ranks) else 0, 1


def _discounted_gain(order: list[int], grades: np.ndarray) -> tuple[float, int]:
    discounts = 1 / np.log2(2 + np.arange(min(_RANKS, len(order))))
    return grades[order[:_RANKS]] @ discounts / (np.sort(grades)[::-1][:_RANKS] @ discounts), 1
