"""Matches the labels in the user's data to the model's answers."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from depthc.errors import DataError
from depthc.evaluation.data import Example
from depthc.evaluation.tasks import Regressor, Task
from depthc.runtime.classifier import Classifier


def has_labels(examples: Sequence[Example]) -> bool:
    return any(example.label not in (None, "") for example in examples)


def read_labels(examples: Sequence[Example], task: Task) -> np.ndarray:
    """The labels in the form of `task.decide`'s answers."""
    if isinstance(task, Regressor):
        return np.array([[_number(example)] for example in examples], np.float32)
    return _classes(examples, task)


def _number(example: Example) -> float:
    try:
        number = float(str(example.label).replace(",", "."))
    except ValueError:
        number = math.nan
    if not abs(number) <= np.finfo(np.float32).max:
        raise DataError(
            f"{example.place}: the label is {example.label!r}; expected a number, because the "
            "model has one output."
        )
    return number


def _classes(examples: Sequence[Example], classifier: Classifier) -> np.ndarray:
    """The labels as bools, [rows, classes]. A label is a class's name, in any case, or its index.

    A multi-label row is a list of those, or one 0 or 1 for every class.
    """
    names = {str(index): index for index in range(len(classifier.labels))}
    names |= {name.lower(): index for index, name in enumerate(classifier.labels)}
    rows = [_parts(example, classifier, names) for example in examples]
    flags = all(len(row) == len(classifier.labels) and set(row) <= {"0", "1"} for row in rows)
    if classifier.multi_label and flags:
        return np.array(rows) == "1"
    truth = np.zeros((len(rows), len(classifier.labels)), bool)
    for example, row, answer in zip(examples, rows, truth, strict=True):
        for part in row:
            if part not in names:
                raise DataError(
                    f"{example.place}: the model has no label {part!r}; expected an index from 0 "
                    f"to {len(answer) - 1}, or one of {classifier.labels[:10]}."
                )
            answer[names[part]] = True
    return truth


def _parts(example: Example, classifier: Classifier, names: dict[str, int]) -> list[str]:
    label = example.label.tolist() if hasattr(example.label, "tolist") else example.label
    if label is None or (label == "" and not classifier.multi_label):
        raise DataError(f"{example.place} has no label. Label every row, or none.")
    if not classifier.multi_label:
        if isinstance(label, list | tuple):
            raise DataError(
                f"{example.place} has a list of labels, and the model gives one. If it is "
                "multi-label, set its config's problem_type to 'multi_label_classification'."
            )
        return [_normal(label)]
    if isinstance(label, str) and _normal(label) not in names:  # A list, as one cell of a table.
        label = [part.strip(" '\"") for part in re.split("[,;|]", label.strip("[] ")) if part]
    return list(map(_normal, label if isinstance(label, list | tuple) else [label]))


def _normal(label: Any) -> str:
    """True, 1, 1.0 and "1.0" are all "1"."""
    text = str(int(label) if isinstance(label, bool) else label).strip().lower()
    return re.sub(r"^(\d+)[.,]0+$", r"\1", text)
