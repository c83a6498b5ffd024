"""Moves lessons that are the original's outputs toward the user's tags or scores."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import stats

from depthc.evaluation.scoring import truth_of
from depthc.evaluation.scoring.spans import Entities
from depthc.fitting.split import Item
from depthc.runtime.tasks import Similarity, Tagger, Task
from depthc.runtime.tasks.rows import EMBEDDING_OUTPUT, cosine
from depthc.training.lessons import Lessons


def follow_labels(task: Task, items: Sequence[Item], lessons: Lessons) -> None:
    """In place. The lessons start with the parts of these items, or of the first of them."""
    if not isinstance(task, Tagger | Similarity):
        return
    items = items[: len(lessons.rows) // len(items[0][1].parts)]
    if (truth := truth_of(task, [example for example, _ in items])) is None:
        return
    if isinstance(task, Tagger):
        for (example, row), outputs in zip(items, lessons.targets, strict=False):
            _trade_logits(row.places, Entities(task).tags(example), *outputs.values())
    else:
        _turn_pairs(truth[:, 0], lessons.targets[: 2 * len(items)])


def follow_words(task: Tagger, lessons: Lessons) -> None:
    """In place: a word's later pieces continue its tag, and special tokens get one fixed tag.

    Taggers are trained on first pieces alone, so they are unsure of the others to the last block.
    One such token keeps its whole row running, for an answer that nothing reads.
    """
    rows = [(row, *own.values()) for row, own in zip(lessons.rows, lessons.targets, strict=True)]
    special = set.intersection(*(set(row.ids) for row, _ in rows))
    surest = max((logits[logits.max(1).argmax()] for _, logits in rows), key=np.max).copy()
    numbers = {label: number for number, label in enumerate(task.labels)}
    begins = [n for label, n in numbers.items() if label[:2] == "B-" and f"I{label[1:]}" in numbers]
    insides = [numbers[f"I{task.labels[n][1:]}"] for n in begins]
    for row, logits in rows:
        starts, continued = set(row.places), surest
        for place, token in enumerate(row.ids):
            if place in starts:
                continued = logits[place].copy()
                continued[insides] = np.maximum(continued[begins], continued[insides])
                continued[begins] = continued.min()
            else:
                logits[place] = surest if token in special else continued


def _trade_logits(places: Sequence[int | None], tags: Sequence[int], logits: Any = None) -> None:
    """Where a word's tag is not the original's, it takes the logit that the original's had."""
    for place, tag in zip(places, tags, strict=True):
        if place is not None:
            pair = [tag, logits[place].argmax()]
            logits[place, pair] = logits[place, pair[::-1]]


def _turn_pairs(scores: np.ndarray, outputs: Sequence[dict[str, np.ndarray]]) -> None:
    """Turns each pair about its middle, until the cosines are in the order of the scores.

    The cosines keep their spread, and the embeddings stay in the original's space.
    """
    both = _unit(np.array([own[EMBEDDING_OUTPUT] for own in outputs]))
    first, second = both[::2], both[1::2]
    wanted = np.quantile(cosine(first, second), (stats.rankdata(scores) - 0.5) / len(scores))
    halves = np.arccos(wanted.clip(-1, 1))[:, None] / 2
    middle, apart = np.cos(halves) * _unit(first + second), np.sin(halves) * _unit(first - second)
    both[::2], both[1::2] = middle + apart, middle - apart
    for own, embedding in zip(outputs, both, strict=True):
        own[EMBEDDING_OUTPUT] = embedding


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
