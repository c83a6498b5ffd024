"""What a classifier's logits mean."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Classifier:
    labels: list[str]
    multi_label: bool

    def decide(self, logits: np.ndarray) -> np.ndarray:
        """The answers as bools, shaped like the logits: one label, or any number, is on."""
        if self.multi_label:
            return logits > 0
        return np.arange(len(self.labels)) == logits.argmax(-1)[..., None]

    def scores(self, logits: np.ndarray) -> np.ndarray:
        if self.multi_label:
            return np.exp(-np.logaddexp(0, -logits))
        return np.exp(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))

    def describe(self, logits: np.ndarray) -> dict[str, Any]:
        """One row's label and its probability; for a multi-label model, a list of each."""
        on = np.flatnonzero(self.decide(logits))
        labels, scores = [self.labels[i] for i in on], self.scores(logits)[on].tolist()
        if self.multi_label:
            return {"label": labels, "score": scores}
        return {"label": labels[0], "score": scores[0]}
