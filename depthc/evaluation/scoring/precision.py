"""Mean average precision as COCO defines it, over boxes of every size, with no crowd regions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

_RECALLS = np.linspace(0, 1, 101)
_MOST_DETECTIONS = 100  # In an image.
_DRAWS = 200


@dataclass(frozen=True)
class MeanAveragePrecision:
    least_overlaps: Any

    def __call__(self, answers: np.ndarray, truth: np.ndarray) -> float:
        return float(self._weighted(answers, truth, np.ones((1, len(truth))))[0])

    def drops(self, original: np.ndarray, answers: np.ndarray, truth: np.ndarray) -> np.ndarray:
        weights = np.random.default_rng(0).dirichlet(np.ones(len(truth)), _DRAWS)
        return self._weighted(original, truth, weights) - self._weighted(answers, truth, weights)

    def _weighted(self, answers: Any, truth: Any, weights: np.ndarray) -> np.ndarray:
        """For each row of `weights`, which has one for each image."""
        answers = [own[:_MOST_DETECTIONS] for own in answers]
        hits = np.vstack(list(map(self._hits, answers, truth)))
        found, wanted = np.vstack(answers), np.vstack(list(truth))
        found_in, wanted_in = (
            np.repeat(range(len(truth)), [*map(len, s)]) for s in (answers, truth)
        )
        precisions = np.zeros(len(weights))
        for number in (classes := np.unique(wanted[:, 5])):
            own = np.flatnonzero(found[:, 5] == number)
            own = own[np.argsort(-found[own, 4], kind="stable")]
            totals = weights[:, wanted_in[wanted[:, 5] == number]].sum(1)
            for draw, by_box in enumerate(weights[:, found_in[own]]):
                precisions[draw] += _average_precision(hits[own].T, by_box, totals[draw])
        return precisions / max(1, len(classes))

    def _hits(self, found: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        """[detections, overlaps]. The surest chooses first, among the objects not yet taken."""
        table, hits = (
            overlaps(found, wanted),
            np.zeros((len(found), len(self.least_overlaps)), bool),
        )
        for column, least in enumerate(self.least_overlaps):
            free = np.ones(len(wanted))
            for row in np.flatnonzero((table >= least).any(1)):
                if table[row, best := (table[row] * free).argmax()] * free[best] >= least:
                    hits[row, column], free[best] = True, 0
        return hits


def _average_precision(hits: np.ndarray, weights: np.ndarray, total: float) -> float:
    right = (hits * weights).cumsum(1)
    precision = np.pad(right / weights.cumsum(), [(0, 0), (0, 1)])
    best_from = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
    places = [np.searchsorted(recall, _RECALLS - 1e-12) for recall in right / total]
    return float(np.take_along_axis(best_from, np.array(places), 1).mean())


def overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The intersection over union of each box with each other of its class."""
    a, b = first[:, None], second[None]
    a_start, a_size, b_start, b_size = a[..., :2], a[..., 2:4], b[..., :2], b[..., 2:4]
    ends = np.minimum(a_start + a_size, b_start + b_size)
    shared = (ends - np.maximum(a_start, b_start)).clip(min=0).prod(-1)
    union = a_size.prod(-1) + b_size.prod(-1) - shared
    return shared / np.maximum(union, 1e-12) * (a[..., 5] == b[..., 5])
