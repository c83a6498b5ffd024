"""Tasks in which a row's output is one vector."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any, ClassVar, Sequence, Union

import numpy as np

from depthc.errors import InputError
from depthc.runtime.rows import Group, Row
from depthc.runtime.tasks.base import Outputs, Task, sigmoid, softmax

EMBEDDING_OUTPUT = "sentence_embedding"


@dataclass(frozen=True)
class Classifier(Task):
    labels: list[str]
    multi_label: bool

    def read(self, outputs: Outputs, row: Any) -> np.ndarray:
        return next(iter(outputs.values()))

    def decide(self, logits: np.ndarray) -> np.ndarray:
        """The answers as bools, shaped like the logits: one label, or any number, is on."""
        if self.multi_label:
            return logits > 0
        return np.arange(len(self.labels)) == logits.argmax(-1)[..., None]

    def scores(self, logits: np.ndarray) -> np.ndarray:
        return sigmoid(logits) if self.multi_label else softmax(logits)

    def describe(self, readings: Sequence[np.ndarray]) -> dict[str, Any]:
        """The label and its probability; for a multi-label model, a list of each."""
        on = np.flatnonzero(self.decide(readings[0]))
        labels, scores = [self.labels[i] for i in on], self.scores(readings[0])[on].tolist()
        if self.multi_label:
            return {"label": labels, "score": scores}
        return {"label": labels[0], "score": scores[0]}


@dataclass(frozen=True)
class Regressor(Task):
    """A model that answers with one number. It stands wherever a Classifier does."""

    labels: ClassVar[list[str]] = []
    multi_label: ClassVar[bool] = False

    def suited(self, given: Any) -> Task:
        has_passages = isinstance(given, (list, tuple)) and len(given) == 2
        return Ranker() if has_passages and isinstance(given[1], (list, tuple)) else Regressor()

    def read(self, outputs: Outputs, row: Any) -> np.ndarray:
        return next(iter(outputs.values()))

    def decide(self, logits: np.ndarray) -> np.ndarray:
        return logits

    def describe(self, readings: Sequence[np.ndarray]) -> dict[str, Any]:
        return {"score": float(readings[0][0])}


RowTask = Union[Classifier, Regressor]  # Those whose answer is a row's logits.


@dataclass(frozen=True)
class Embedder(Task):
    def suited(self, given: Any) -> Task:
        return Embedder() if isinstance(given, str) else Similarity()

    def read(self, outputs: Outputs, row: Any) -> np.ndarray:
        return outputs[EMBEDDING_OUTPUT]

    def describe(self, readings: Sequence[np.ndarray]) -> dict[str, Any]:
        return {"embedding": readings[0].tolist()}


class _InParts(Task):
    def encode(self, encoder: Any, inputs: Sequence[Any]) -> list[Row]:
        parts = list(map(self.parts, inputs))
        rows = iter(encoder.encode(list(itertools.chain(*parts))))
        groups = ([next(rows) for _ in own] for own in parts)
        return [Group(group, any(row.truncated for row in group)) for group in groups]


class Ranker(_InParts, Regressor):
    """A cross-encoder that is given a query with a list of passages."""

    @property
    def of_parts(self) -> Task:
        return Regressor()

    def parts(self, given: Any) -> list[Any]:
        if not isinstance(self.suited(given), Ranker) or not given[1]:
            raise InputError("Each row must be a query and a list of one or more passages.")
        return [(given[0], passage) for passage in given[1]]

    def describe(self, readings: Sequence[np.ndarray]) -> dict[str, Any]:
        scores = np.concatenate(readings)
        return {"order": np.argsort(-scores, kind="stable").tolist(), "scores": scores.tolist()}


class Similarity(_InParts, Embedder):
    """An embedder that is given two texts."""

    @property
    def of_parts(self) -> Task:
        return Embedder()

    def parts(self, given: Any) -> list[Any]:
        if not isinstance(given, (list, tuple)) or len(given) != 2:
            raise InputError("The rows must all be texts, or all be pairs of texts.")
        return list(given)

    def describe(self, readings: Sequence[np.ndarray]) -> dict[str, Any]:
        return {"score": float(cosine(*readings))}


def cosine(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    sizes = np.linalg.norm(first, axis=-1) * np.linalg.norm(second, axis=-1)
    return (first * second).sum(-1) / np.maximum(sizes, 1e-12)
