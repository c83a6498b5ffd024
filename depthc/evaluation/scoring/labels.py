"""Matches the labels in the user's data to the model's answers."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from depthc.errors import DataError
from depthc.evaluation.data import Example
from depthc.runtime.tasks import Classifier

_SYNONYMS = {
    "pos": "positive",
    "neg": "negative",
    "neu": "neutral",
    "not entailment": "not_entailment",
}
_UNNAMED = re.compile(r"label_\d+")


def has_labels(examples: Sequence[Example]) -> bool:
    return any(
        not (e.label is None or (isinstance(e.label, str) and not e.label)) for e in examples
    )


def class_numbers(labels: Sequence[str]) -> dict[str, int]:
    """By every way to name a class: its number, its name in any case, or one of its synonyms."""
    synonyms = [(normal(part), n) for n, name in enumerate(labels) for part in name.split(",")]
    counts = Counter(part for part, _ in synonyms)
    names = {part: number for part, number in synonyms if counts[part] == 1}
    names |= {str(number): number for number in range(len(labels))}
    return names | {normal(name): number for number, name in enumerate(labels)}


def class_number(names: dict[str, int], label: Any) -> int:
    """A dataset's own name for a class counts if the model knows it. Otherwise its number does."""
    for name in (normal(label), str(getattr(label, "number", ""))):
        if name in names:
            return names[name]
    known = [name for name in names if not name.isdigit() and not _UNNAMED.fullmatch(name)]
    raise ValueError(
        f"the model has no label {str(label)!r}; expected an index from 0 to "
        f"{max(names.values())}{f', or a name such as {known[:10]}' * bool(known)}. "
        "--label NAME=CLASS (label_map= in Python) translates other names"
    )


def read_number(example: Example) -> float:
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


def read_classes(examples: Sequence[Example], classifier: Classifier) -> np.ndarray:
    """As bools, [rows, classes]. A multi-label row is a list, or one 0 or 1 for every class."""
    names, count = class_numbers(classifier.labels), len(classifier.labels)
    rows = [_parts(example, classifier, names) for example in examples]
    flags = all(len(row) == count and set(map(normal, row)) <= {"0", "1"} for row in rows)
    if classifier.multi_label and flags:
        return np.array([list(map(normal, row)) for row in rows]) == "1"
    truth = np.zeros((len(rows), count), bool)
    for example, row, answer in zip(examples, rows, truth, strict=True):
        try:
            answer[[class_number(names, part) for part in row]] = True
        except ValueError as error:
            raise DataError(f"{example.place}: {error}.") from error
    return truth


def _parts(example: Example, classifier: Classifier, names: dict[str, int]) -> list[Any]:
    label = example.label.tolist() if hasattr(example.label, "tolist") else example.label
    if label is None or (label == "" and not classifier.multi_label):
        raise DataError(f"{example.place} has no label. Label every row, or none.")
    if not classifier.multi_label:
        if isinstance(label, list | tuple):
            raise DataError(
                f"{example.place} has a list of labels, and the model gives one. If it is "
                "multi-label, set its config's problem_type to 'multi_label_classification'."
            )
        return [label]
    if isinstance(label, str) and normal(label) not in names:  # A list, as one cell of a table.
        label = [part.strip(" '\"") for part in re.split("[,;|]", label.strip("[] ")) if part]
    return list(label) if isinstance(label, list | tuple) else [label]


def normal(label: Any) -> str:
    """True, 1, 1.0 and "1.0" are all "1"."""
    text = str(int(label) if isinstance(label, bool) else label).strip().lower()
    return _SYNONYMS.get(text) or re.sub(r"^(\d+)[.,]0+$", r"\1", text)
