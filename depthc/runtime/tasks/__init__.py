"""What a model's outputs mean. A manifest names one of these."""

from __future__ import annotations

from depthc.runtime.tasks.base import Task
from depthc.runtime.tasks.rows import Classifier, Embedder, Ranker, Regressor, Similarity
from depthc.runtime.tasks.spans import Answerer, Tagger, Words
from depthc.runtime.tasks.vision import Detector, Segmenter

TASKS = {
    task.__name__: task
    for task in (Classifier, Regressor, Embedder, Tagger, Answerer, Detector, Segmenter)
}
__all__ = ["TASKS", "Answerer", "Classifier", "Detector", "Embedder", "Ranker", "Regressor"]
__all__ += ["Segmenter", "Similarity", "Tagger", "Task", "Words"]
