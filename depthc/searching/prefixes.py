"""Hidden states, kept in a tree of path prefixes under a memory cap."""

from __future__ import annotations

import itertools
from collections import OrderedDict

from torch import Tensor

from depthc.searching.edits import Path

# One input's stream after a block, and then whatever else that visit must leave behind.
Visit = tuple[Tensor, ...]


class PrefixTree:
    """When it is full, the prefix that was used longest ago goes."""

    def __init__(self, most_bytes: float) -> None:
        self.most_bytes = most_bytes
        self.bytes = 0
        self._visits: OrderedDict[tuple[int, Path], Visit] = OrderedDict()

    def along(self, row: int, path: Path) -> list[Visit]:
        """The path's visits, as far as they are known."""
        prefixes = ((row, path[:end]) for end in range(1, len(path) + 1))
        known = list(itertools.takewhile(self._visits.__contains__, prefixes))
        for key in reversed(known):  # So that a prefix outlasts all that go on from it.
            self._visits.move_to_end(key)
        return [self._visits[key] for key in known]

    def add(self, row: int, prefix: Path, visit: Visit) -> None:
        self.bytes -= _size(self._visits.pop((row, prefix), ()))
        while self._visits and self.bytes + _size(visit) > self.most_bytes:
            self.bytes -= _size(self._visits.popitem(last=False)[1])
        if _size(visit) <= self.most_bytes:
            # Copies, because a view would keep its whole batch alive.
            self._visits[row, prefix] = tuple(tensor.clone() for tensor in visit)
            self.bytes += _size(visit)


def _size(visit: Visit) -> int:
    return sum(tensor.nbytes for tensor in visit)
