"""For each task: its metrics, its labels, and when two answers count as the same."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from depthc.evaluation.data import Example
from depthc.evaluation.scoring.base import Scoring
from depthc.evaluation.scoring.labels import has_labels
from depthc.evaluation.scoring.rows import Classes, Numbers, Rankings, Similarities, Vectors
from depthc.evaluation.scoring.spans import Entities, Quotes
from depthc.evaluation.scoring.vision import Boxes, Masks
from depthc.runtime import tasks

_SCORINGS: dict[type, Any] = {
    tasks.Classifier: Classes,
    tasks.Regressor: Numbers,
    tasks.Ranker: Rankings,
    tasks.Embedder: Vectors,
    tasks.Similarity: Similarities,
    tasks.Tagger: Entities,
    tasks.Answerer: Quotes,
    tasks.Detector: Boxes,
    tasks.Segmenter: Masks,
}
__all__ = ["Scoring", "scoring_of", "truth_of"]


def scoring_of(task: tasks.Task) -> Scoring:
    return _SCORINGS[type(task)](task)


def truth_of(task: tasks.Task, examples: Sequence[Example]) -> np.ndarray | None:
    """None where there are no labels, or the task has no use for any."""
    scoring = scoring_of(task)
    return scoring.truth(examples) if scoring.metrics and has_labels(examples) else None
