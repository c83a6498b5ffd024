"""The paths that are one edit away from a path."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from depthc.searching.settings import Settings

Path = tuple[int, ...]

MOST_TURNS = 2  # Of one block, in a path that routers can take.

_MOST_BLOCKS, _MOST_REPEATS = 4, 4
_MOST_SKIPPED_FOR_ROUTERS = 2


@dataclass(frozen=True)
class Edits:
    settings: Settings
    block_count: int

    @property
    def untouched(self) -> Path:
        return tuple(range(self.block_count))

    def of(self, path: Path) -> list[Path]:
        longest = self.settings.max_length or 0
        found = (edited for edited in self._all(path) if 0 < len(edited) <= longest)
        return list(dict.fromkeys(filter(is_routable, found) if self._for_routers else found))

    @property
    def _for_routers(self) -> bool:
        return self.settings.method == "dr-llm"

    def _all(self, path: Path) -> Iterator[Path]:
        space = self.settings.space
        for size in range(
            1, 1 + (_MOST_SKIPPED_FOR_ROUTERS if self._for_routers else _MOST_BLOCKS)
        ):
            for start in range(len(path) - size + 1):
                before, span, after = path[:start], path[start : start + size], path[start + size :]
                if space != "repeat":
                    yield before + after
                for repeats in range(1, _MOST_REPEATS + 1) if space != "skip" else ():
                    yield before + span * (1 + repeats) + after


def is_routable(path: Path) -> bool:
    """Whether skipping, running or repeating each block in turn gives it."""
    in_order = list(path) == sorted(path)
    return in_order and all(a != b for a, b in zip(path, path[MOST_TURNS:], strict=False))
