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
        """Each pixel's class. The logits are enlarged one class at a time, to bound memory."""
        from PIL import Image

        best = np.full(row.size[::-1], -np.inf, np.float32)
        classes = np.zeros(best.shape, np.min_scalar_type(len(self.labels)))
        for number, plane in enumerate(next(iter(outputs.values()))):
            logits = np.asarray(Image.fromarray(plane).resize(row.size, Image.Resampling.BILINEAR))
            classes[logits > best] = number
            np.maximum(best, logits, out=best)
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
