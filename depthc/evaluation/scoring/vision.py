"""Scoring for boxes and for masks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from depthc.evaluation.data import Example
from depthc.evaluation.scoring.base import Scoring
from depthc.evaluation.scoring.labels import class_number, class_numbers
from depthc.evaluation.scoring.metrics import Metric, by_row
from depthc.evaluation.scoring.precision import MeanAveragePrecision, overlaps
from depthc.runtime.images import open_image
from depthc.runtime.tasks.vision import SURE

_SEEN, _SAME_BOX = 0.25, 0.5  # A score, and an intersection over union.
_SAME_PIXELS = 0.95
_UNLABELLED = 255


class Boxes(Scoring):
    """An answer or a label is [objects, 6], as a Detector reads them."""

    agreement = (
        f"each object that one scores {SURE} or more has a box of its class in the other, with a "
        f"score of {_SEEN} and an IoU of {_SAME_BOX}"
    )

    @property
    def metrics(self) -> Mapping[str, Metric]:
        return {
            "map": MeanAveragePrecision(np.linspace(0.5, 0.95, 10)),
            "map50": MeanAveragePrecision([0.5]),
        }

    @property
    def classes(self) -> list[str]:
        return self.task.labels

    def differ(self, original: Any, answer: Any) -> bool:
        return bool(len(_lost(original, answer)) or len(_lost(answer, original)))

    def distance(self, original: np.ndarray, answers: np.ndarray) -> float:
        lost = sum(
            len(_lost(a, b)) + len(_lost(b, a)) for a, b in zip(original, answers, strict=True)
        )
        return lost / max(1, sum((own[:, 4] >= SURE).sum() for own in (*original, *answers)))

    def class_changes(self, original: np.ndarray, answers: np.ndarray) -> tuple[Any, Any]:
        sides = map(_lost, original, answers), (own[own[:, 4] >= SURE, 5] for own in original)
        lost, had = (
            np.bincount(np.hstack([*s]).astype(int), minlength=len(self.classes)) for s in sides
        )
        return lost, had

    def label(self, example: Example) -> Any:
        if not isinstance(example.label, Mapping) or "boxes" not in example.label:
            raise ValueError("expected 'boxes', as [x, y, width, height], and 'category_ids'")
        boxes, names = np.reshape(example.label["boxes"], (-1, 4)), class_numbers(self.task.labels)
        classes = [class_number(names, name) for name in example.label["classes"]]
        if len(classes) != len(boxes):
            raise ValueError(f"there are {len(classes)} classes for {len(boxes)} boxes")
        return np.column_stack([boxes, np.ones(len(boxes)), classes]).astype(float)

    def extremes(self, truth: np.ndarray) -> tuple[Any, Any, Any]:
        """Of the commonest class: as the only one of a class, it would outweigh many rows."""
        classes = np.vstack([*truth])[:, 5].astype(int)
        right = np.array([[0, 0, 1, 1, 1, np.bincount(classes, minlength=1).argmax()]])
        return right, right, right[:0]

    def shown(self, answer: Any) -> str:
        return (
            ", ".join(found["label"] for found in self.task.describe([answer])["objects"]) or "none"
        )


def _lost(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The classes of the first's sure objects that the second does not see."""
    sure, seen = first[first[:, 4] >= SURE], second[second[:, 4] >= _SEEN]
    return sure[~(overlaps(sure, seen) >= _SAME_BOX).any(1), 5]


class Masks(Scoring):
    """An answer is each pixel's class. A label has -1 where a pixel has none."""

    agreement = f"at least {_SAME_PIXELS:.0%} of the pixels have the same class"

    @property
    def metrics(self) -> Mapping[str, Metric]:
        return {"miou": by_row(self._areas, _mean_ratio), "pixel_accuracy": by_row(_right_pixels)}

    def differ(self, original: Any, answer: Any) -> bool:
        return bool((original == answer).mean() < _SAME_PIXELS)

    def distance(self, original: np.ndarray, answers: np.ndarray) -> float:
        return float(np.mean([(a != b).mean() for a, b in zip(original, answers, strict=True)]))

    def label(self, example: Example) -> Any:
        if not isinstance(example.label, Mapping) or "mask" not in example.label:
            raise ValueError("expected a 'mask', an image of class numbers")
        mask, count = open_image(example.label["mask"]), len(self.task.labels)
        mask = mask.resize(open_image(example.input).size, Image.Resampling.NEAREST)
        given = np.asarray(mask).astype(np.int16)
        classes = np.where(
            (given == _UNLABELLED) & (count < _UNLABELLED), -1, given - self.task.first_label
        )
        if classes.ndim != 2 or classes.max() >= count:
            raise ValueError(
                f"its mask is {mask.mode}, with values up to {given.max()}; expected one channel, "
                f"with the model's {count} classes numbered from {self.task.first_label}"
            )
        return classes

    def extremes(self, truth: np.ndarray) -> tuple[Any, Any, Any]:
        return truth[0], truth[0].clip(min=0), (truth[0] + 1) % len(self.task.labels)

    def shown(self, answer: Any) -> str:
        shares = self.task.describe([answer])["segments"]
        return ", ".join(f"{k} {shares[k]:.0%}" for k in sorted(shares, key=shares.get)[:-5:-1])

    def _areas(self, answer: np.ndarray, truth: np.ndarray) -> np.ndarray:
        """For each class its intersection, and then for each its union."""
        sides = truth[answer == truth], answer[truth >= 0], truth[truth >= 0]
        both, ours, theirs = (np.bincount(side, minlength=len(self.task.labels)) for side in sides)
        return np.append(both, ours + theirs - both)


def _mean_ratio(sums: np.ndarray) -> np.ndarray:
    both, either = np.split(sums, 2, axis=-1)
    return (both / np.maximum(either, 1e-12)).sum(-1) / np.maximum((either > 0).sum(-1), 1)


def _right_pixels(answer: np.ndarray, truth: np.ndarray) -> tuple[int, int]:
    return int((answer == truth).sum()), int((truth >= 0).sum())
