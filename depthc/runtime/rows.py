"""What the model reads, one row at a time, and how rows are put into batches."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Hashable, Iterable, Sequence

import numpy as np

_MAX_BATCH_POSITIONS = 4096  # Bounds a batch's memory when its rows are long.


class Row:
    truncated = False

    @property
    def length(self) -> int:
        """In tokens."""
        raise NotImplementedError

    @property
    def key(self) -> Hashable:
        """Equal for rows that the model cannot tell apart."""
        raise NotImplementedError

    @property
    def parts(self) -> Sequence[Row]:
        return [self]


@dataclass(frozen=True)
class Group(Row):
    """The rows that answer one input together, such as a query's with each of its passages."""

    members: Sequence[Row]
    truncated: bool

    @property
    def length(self) -> int:
        return sum(row.length for row in self.members)

    @property
    def key(self) -> Hashable:
        return tuple(row.key for row in self.members)

    @property
    def parts(self) -> Sequence[Row]:
        return self.members


def flatten(rows: Iterable[Row]) -> list[Row]:
    return [part for row in rows for part in row.parts]


def regroup(rows: Iterable[Row], by_part: Iterable[Any]) -> list[list[Any]]:
    items = iter(by_part)
    return [[next(items) for _ in row.parts] for row in rows]


class Encoder:
    """From the user's texts or images to a model's inputs."""

    def encode(self, inputs: Sequence[Any]) -> list[Any]:
        raise NotImplementedError

    def feed(self, rows: Sequence[Any]) -> dict[str, np.ndarray]:
        raise NotImplementedError

    def shape(self, row: Any) -> tuple[int, ...]:
        """Rows share a batch only if this is equal, because padding would change their answers."""
        raise NotImplementedError

    def batches(self, rows: Sequence[Row], batch_size: int = 32) -> list[list[int]]:
        """The rows' indices in batches of similar length."""
        batches: list[list[int]] = []
        for index in sorted(range(len(rows)), key=lambda i: (self.shape(rows[i]), rows[i].length)):
            room = min(batch_size, _MAX_BATCH_POSITIONS // rows[index].length)
            last = batches[-1] if batches else []
            if 0 < len(last) < room and self.shape(rows[last[0]]) == self.shape(rows[index]):
                last.append(index)
            else:
                batches.append([index])
        return batches


def in_row_order(batches: Sequence[Sequence[int]], results: Sequence[Any]) -> np.ndarray:
    """Joins one array for each batch into one array in the order of the rows."""
    return np.concatenate(results)[np.argsort(np.concatenate(batches))]
