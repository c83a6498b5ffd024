"""What every task's scoring has. Answers and labels are arrays with one entry for each input."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from depthc.errors import DataError, PolicyError
from depthc.evaluation.data import Example
from depthc.evaluation.scoring.metrics import Metric
from depthc.runtime.rows import Row


@dataclass(frozen=True)
class Scoring:
    task: Any
    agreement: ClassVar[str]  # Completes "Two answers agree if".

    @property
    def metrics(self) -> Mapping[str, Metric]:
        """The first is the usual one."""
        return {}

    @property
    def classes(self) -> list[str]:
        """Those whose agreement is held one by one."""
        return []

    def answers(self, rows: Sequence[Row], readings: Sequence[Any]) -> np.ndarray:
        """From the task's reading of each part of each row."""
        return objects(readings)

    def changed(self, original: np.ndarray, answers: np.ndarray) -> np.ndarray:
        return np.array(list(map(self.differ, original, answers)), bool)

    def differ(self, original: Any, answer: Any) -> bool:
        return bool(original != answer)

    def distance(self, original: np.ndarray, answers: np.ndarray) -> float:
        """Puts candidates in order. Where few rows change, it should tell more than their share."""
        return float(self.changed(original, answers).mean())

    def class_changes(self, original: np.ndarray, answers: np.ndarray) -> tuple[Any, Any]:
        """For each class, how many of the original's were lost, and how many it had."""
        return np.zeros(0, int), np.zeros(0, int)

    def truth(self, examples: Sequence[Example]) -> np.ndarray:
        return objects(map(self._label, examples))

    def label(self, example: Example) -> Any:
        raise NotImplementedError

    def extremes(self, truth: np.ndarray) -> tuple[Any, Any, Any]:
        """A made-up row's label, an answer that is right for it, and one that is wrong."""
        raise NotImplementedError

    def shown(self, answer: Any) -> str:
        return str(answer)

    def metric_name(self, name: str | None) -> str:
        names = list(self.metrics)
        if not names:
            raise PolicyError("Single texts give an embedder no metric. Give pairs with scores.")
        if name is not None and name not in names:
            raise PolicyError(
                f"The metric {name!r} does not suit this model; expected one of {names}."
            )
        return name or names[0]

    def _label(self, example: Example) -> Any:
        if example.label is None:
            raise DataError(f"{example.place} has no label. Label every row, or none.")
        try:
            return self.label(example)
        except DataError:
            raise
        except (ValueError, TypeError, KeyError, IndexError) as error:
            raise DataError(f"{example.place}: cannot use the label: {error}.") from error


def objects(items: Iterable[Any]) -> np.ndarray:
    """A flat array, even of items that are arrays themselves."""
    return np.fromiter(items, object)
