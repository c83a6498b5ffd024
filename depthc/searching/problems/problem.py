"""The interface between a search and a task."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from depthc.fitting.subject import Subject
from depthc.runtime.model import CompiledModel
from depthc.runtime.text import Tokens
from depthc.searching.edits import Path
from depthc.searching.prefixes import Visit

GROUP = 16  # Inputs that are searched together. It is fixed, so that sharding changes no batch.

_CONFIDENCE_DIGITS = 3


class Answer(NamedTuple):
    value: Any  # Anything that JSON holds.
    confidence: float

    @classmethod
    def of(cls, value: Any, confidence: Any) -> Answer:
        """Rounded, so that a last bit cannot steer a search."""
        return cls(value, round(float(np.nan_to_num(confidence)), _CONFIDENCE_DIGITS))


@dataclass
class Walk:
    """One input on its way along a path."""

    place: int  # In its batch.
    path: Path
    hidden: Tensor
    left: list[Visit] = field(default_factory=list)  # For each visit so far, what it left behind.

    @classmethod
    def resumed(cls, place: int, path: Path, start: Tensor, visits: Sequence[Visit]) -> Walk:
        return cls(place, path, visits[-1][0] if visits else start, [v[1:] for v in visits])

    @property
    def done(self) -> int:
        return len(self.left)

    def advance(self, visit: Visit) -> None:
        self.hidden = visit[0]
        self.left.append(visit[1:])


def in_step(walks: Sequence[Walk]) -> Iterator[tuple[int, list[Walk]]]:
    """A block, and the walks that must be advanced through it.

    The lowest block goes first, so a walk that has turned back catches up and shares the rest.
    """
    while going := [walk for walk in walks if walk.done < len(walk.path)]:
        block = min(walk.path[walk.done] for walk in going)
        yield block, [walk for walk in going if walk.path[walk.done] == block]


class Batch(ABC):
    """Some inputs, embedded. A stream has its tokens first, and no padding."""

    rows: Sequence[int]
    starts: Sequence[Tensor]

    @abstractmethod
    def block(self, index: int, walks: Sequence[Walk]) -> list[Visit]: ...

    @abstractmethod
    def answers(
        self, walks: Sequence[Walk], rng: np.random.Generator | None
    ) -> Iterator[list[Answer]]:
        """At the end of their paths: the likeliest, or with `rng` one sample after another."""


class Problem(ABC):
    subject: Subject
    prompts: Sequence[Tokens]  # What a router reads of each input.
    keys: Sequence[Any] | None
    levels: Sequence[str | None]
    has_confidence = True

    @abstractmethod
    def batch(self, rows: Sequence[int], cost: Counter[str]) -> Batch:
        """It adds its work to the cost's "flops"."""

    @abstractmethod
    def served(self, model: CompiledModel, rows: Sequence[int]) -> tuple[list[Any], float]:
        """A compiled model's answers, and the mean number of blocks that it ran."""

    def content(self, row: int) -> Any:
        """All that the model reads. Inputs with the same are repeats."""
        return self.prompts[row].ids

    def match(self, first: Any, second: Any) -> float:
        return float(first == second)

    def right(self, row: int, answer: Answer) -> float:
        assert self.keys is not None
        return self.match(answer.value, self.keys[row])

    def groups(self, rows: Sequence[int]) -> list[list[int]]:
        batches = self.subject.encoder.batches([self.prompts[row] for row in rows], GROUP)
        return [[rows[place] for place in batch] for batch in batches]
