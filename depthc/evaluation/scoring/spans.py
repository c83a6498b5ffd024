"""Scoring for tags and for answers to questions."""

from __future__ import annotations

import re
import string
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from depthc.evaluation.data import Example
from depthc.evaluation.scoring.base import Scoring, objects
from depthc.evaluation.scoring.labels import class_number, class_numbers
from depthc.evaluation.scoring.metrics import Metric, by_row
from depthc.runtime.rows import Row, regroup
from depthc.runtime.tasks.spans import Words, entities_of

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


class Entities(Scoring):
    """An answer is the set of a text's entities. Where tags have no prefix, F1 is word accuracy."""

    agreement = "they find exactly the same entities in the text"

    @property
    def metrics(self) -> Mapping[str, Metric]:
        return {"entity_f1": by_row(lambda a, b: (2 * len(a & b), len(a) + len(b)))}

    @property
    def classes(self) -> list[str]:
        return sorted({kind for tag in self.task.labels for kind, *_ in entities_of([tag])})

    def answers(self, rows: Sequence[Row], readings: Sequence[Any]) -> np.ndarray:
        return objects(frozenset(entities_of(reading["tags"])) for reading in readings)

    def class_changes(self, original: np.ndarray, answers: np.ndarray) -> tuple[Any, Any]:
        counts = [
            Counter(e[0] for own in sets for e in own) for sets in (original - answers, original)
        ]
        lost, had = (np.array([count[kind] for kind in self.classes], int) for count in counts)
        return lost, had

    def tags(self, example: Example) -> list[int]:
        tags = example.label.split() if isinstance(example.label, str) else list(example.label)
        if not isinstance(example.input, Words) or len(tags) != len(example.input):
            count = len(example.input) if isinstance(example.input, Words) else "no list of"
            raise ValueError(f"there are {len(tags)} tags for {count} tokens; expected one each")
        return [class_number(self._names, tag) for tag in tags]

    def label(self, example: Example) -> Any:
        return frozenset(entities_of([self.task.labels[tag] for tag in self.tags(example)]))

    def extremes(self, truth: np.ndarray) -> tuple[Any, Any, Any]:
        right = frozenset([("", 0, 0)])
        return right, right, frozenset()

    def shown(self, answer: Any) -> str:
        ordered = sorted(answer, key=lambda entity: entity[1])
        return (
            ", ".join(f"{kind} at words {first}-{last}" for kind, first, last in ordered) or "none"
        )

    @cached_property
    def _names(self) -> dict[str, int]:
        return class_numbers(self.task.labels)


class Quotes(Scoring):
    """An answer is a text, compared as SQuAD does. A label is all the texts that count as right."""

    agreement = "they are the same words, but for case, punctuation and articles"

    @property
    def metrics(self) -> Mapping[str, Metric]:
        return {
            "f1": by_row(lambda answer, right: (max(_overlap(answer, r) for r in right), 1)),
            "exact_match": by_row(lambda answer, right: (answer in right, 1)),
        }

    def answers(self, rows: Sequence[Row], readings: Sequence[Any]) -> np.ndarray:
        return objects(_bare(self.task.describe(own)["answer"]) for own in regroup(rows, readings))

    def label(self, example: Example) -> Any:
        texts = example.label["text"] if isinstance(example.label, Mapping) else example.label
        texts = texts if isinstance(texts, list | tuple | np.ndarray) else [texts]
        return {_bare(str(t["text"] if isinstance(t, Mapping) else t)) for t in texts} or {""}

    def extremes(self, truth: np.ndarray) -> tuple[Any, Any, Any]:
        return {"right"}, "right", "wrong"


def _bare(text: str) -> str:
    return " ".join(re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split())


def _overlap(answer: str, right: str) -> float:
    ours, theirs = Counter(answer.split()), Counter(right.split())
    return 2 * (ours & theirs).total() / (ours + theirs).total() if answer or right else 1
