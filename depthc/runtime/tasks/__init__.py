"""What a model's outputs mean. A manifest names one of these."""

from __future__ import annotations

from typing import Any

from depthc.runtime.tasks.base import Task
from depthc.runtime.tasks.rows import Classifier, Embedder, Ranker, Regressor, Similarity
from depthc.runtime.tasks.spans import Answerer, Tagger, Words
from depthc.runtime.tasks.vision import Detector, Segmenter
from depthc.runtime.typed import from_json

_STORED = {
    task.__name__: task
    for task in (Classifier, Regressor, Embedder, Tagger, Answerer, Detector, Segmenter)
}
__all__ = ["Answerer", "Classifier", "Detector", "Embedder", "Ranker", "Regressor"]
__all__ += ["Segmenter", "Similarity", "Tagger", "Task", "Words", "task_named"]


def task_named(entry: dict[str, Any] | None) -> Task:
    """From a manifest's entry."""
    fields = dict(entry or {})
    return from_json(_STORED[fields.pop("kind")], fields) if fields else Task()
