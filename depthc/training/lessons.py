"""The rows to learn from, and their order."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from depthc.errors import DataError
from depthc.runtime.rows import Encoder
from depthc.runtime.tasks import Regressor
from depthc.runtime.tasks.rows import RowTask

_BATCHES_A_BUCKET = 50


@dataclass(frozen=True)
class Batch:
    rows: list[int]
    depth: int | None = None  # When set, only the first blocks run, with the exits among them.
    dropped: frozenset[int] = frozenset()  # Blocks that do not run.
    settles_from: int = 0  # No token exits until this many blocks have run.
    merges: bool = True  # If not, every token takes every block.


@dataclass(frozen=True)
class Lessons:
    encoder: Encoder
    rows: Sequence[Any]
    targets: Any  # For each row, what its Learner wants of it.

    def epoch(self, chosen: Sequence[int], batch_size: int, rng: random.Random) -> list[list[int]]:
        """Shuffled batches whose rows have similar lengths, so that little time goes to padding."""
        order = rng.sample(chosen, len(chosen))
        size = batch_size * _BATCHES_A_BUCKET
        batches = []
        for bucket in (order[start : start + size] for start in range(0, len(order), size)):
            places = self.encoder.batches([self.rows[index] for index in bucket], batch_size)
            batches += [[bucket[place] for place in batch] for batch in places]
        rng.shuffle(batches)
        return batches


def check_varied(task: RowTask, answers: np.ndarray, whose: str) -> None:
    """Training on one answer would teach the model to give it for everything."""
    if (answers != answers[0]).any():
        return
    if isinstance(task, Regressor):
        found = f"one value only, {answers[0, 0]:g}"
    else:
        found = f"one class only, {[task.labels[i] for i in np.flatnonzero(answers[0])]}"
    raise DataError(
        f"{whose} have {found}, on all {len(answers):,} training rows. The model would learn to "
        "give that answer for everything. Add rows with other answers."
    )
