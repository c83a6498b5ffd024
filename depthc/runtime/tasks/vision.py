"""Tasks whose answers are parts of an image, in the pixels of the upright original."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Sequence

import numpy as np

from depthc.runtime.images import Pixels
from depthc.runtime.tasks.base import Outputs, Task, sigmoid, softmax

SURE = 0.5  # The score from which a detection is reported.


@dataclass(frozen=True)
class Detector(Task):
    labels: list[str]

    def read(self, outputs: Outputs, row: Pixels) -> np.ndarray:
        """[queries, 6], the surest first: x, y, width, height, score and class."""
        logits, boxes = outputs["logits"], outputs["pred_boxes"] * np.tile(row.size, 2)
        has_no_object = logits.shape[1] > len(self.labels)
        chances = softmax(logits)[:, :-1] if has_no_object else sigmoid(logits)
        corners = boxes[:, :2] - boxes[:, 2:] / 2
        found = np.column_stack([corners, boxes[:, 2:], chances.max(1), chances.argmax(1)])
        return found[np.argsort(-found[:, 4], kind="stable")]

    def describe(self, readings: Sequence[np.ndarray]) -> dict[str, Any]:
        sure = (found for found in readings[0].tolist() if found[4] >= SURE)
        return {
            "objects": [
                {"label": self.labels[int(f[5])], "score": f[4], "box": f[:4]} for f in sure
            ]
        }


@dataclass(frozen=True)
class Segmenter(Task):
    labels: list[str]
    first_label: int  # What a mask file calls the model's class 0. Anything lower is unlabelled.

    def read(self, outputs: Outputs, row: Pixels) -> np.ndarray:
        """Each pixel's best class, once the logits are enlarged bilinearly, a line at a time.

        A class that is best at two neighbours is best between them, so only edges are blended.
        """
        grid = np.ascontiguousarray(next(iter(outputs.values())).transpose(1, 2, 0))
        (width, height), kind = row.size, np.min_scalar_type(len(self.labels))
        classes = np.empty((height, width), kind)
        left, right, across = _neighbours(grid.shape[1], width)
        for found, top, bottom, down in zip(classes, *_neighbours(len(grid), height)):
            line = _between(grid[top], grid[bottom], down)
            best = line.argmax(1)
            found[:] = best[left]
            edge = np.flatnonzero(found != best[right])
            found[edge] = _between(line[left[edge]], line[right[edge]], across[edge]).argmax(1)
        return classes

    def describe(self, readings: Sequence[np.ndarray]) -> dict[str, Any]:
        """Its runs are the mask, row by row, as pairs of a class and a number of pixels."""
        flat = readings[0].ravel()
        starts = np.flatnonzero(np.append(True, flat[1:] != flat[:-1]))
        shares = np.bincount(flat) / flat.size
        return {
            "segments": {self.labels[n]: float(shares[n]) for n in np.flatnonzero(shares)},
            "size": list(readings[0].shape[::-1]),
            "runs": np.column_stack([flat[starts], np.diff(starts, append=flat.size)]).tolist(),
        }


def _neighbours(old: int, new: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each new pixel of an axis, the old ones around it, and how near it is to the second."""
    centres = ((np.arange(new) + 0.5) * old / new - 0.5).clip(0, old - 1)
    first = centres.astype(int)
    return first, np.minimum(first + 1, old - 1), (centres - first).astype(np.float32)[:, None]


def _between(first: np.ndarray, second: np.ndarray, share: np.ndarray) -> np.ndarray:
    return first + (second - first) * share
