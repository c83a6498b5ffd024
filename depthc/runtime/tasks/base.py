"""The steps from one of the user's inputs to its answer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping, Sequence

import numpy as np

from depthc.runtime.rows import Row

Outputs = Mapping[str, np.ndarray]  # One row's, without its padding.


@dataclass(frozen=True)
class Task:
    """As it stands, it suits any model: the answer is the outputs."""

    def suited(self, given: Any) -> Task:
        """The task that this input sets the model. An embedder given a pair compares it."""
        return self

    @property
    def of_parts(self) -> Task:
        """The task of each row that the model reads."""
        return self

    def parts(self, given: Any) -> list[Any]:
        """The texts, pairs or images that the model reads for one input."""
        return [given]

    def encode(self, encoder: Any, inputs: Sequence[Any]) -> list[Row]:
        return encoder.encode(inputs)

    def read(self, outputs: Outputs, row: Any) -> Any:
        """As much of a row's outputs as its answer needs."""
        return outputs

    def describe(self, readings: Sequence[Any]) -> dict[str, Any]:
        """The answer as JSON, from a reading of each part."""
        return {name: array.tolist() for name, array in readings[0].items()}


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))
