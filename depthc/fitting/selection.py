"""Chooses an operating point on the holdout, in a way that keeps the test's guarantee.

The candidates are ordered before the holdout is read, and testing stops at the first failure. A
point that breaks the promise can then be chosen only if the first such point passes its own test,
so many candidates cost no more confidence than one (fixed-sequence testing).
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from depthc.fitting.thresholds import Rung
from depthc.policies.curve import Family, Point

T = TypeVar("T")


@dataclass(frozen=True)
class Candidate:
    kind: str  # Those of one kind take a like time for their FLOPs.
    family: Family
    rung: Rung

    @property
    def point(self) -> Point:
        return Point(self.family, self.rung.thresholds.tolist())


def safest_first(candidates: Iterable[Candidate]) -> list[Candidate]:
    """By expected risk, without those that a safer one beats on work too."""
    kept: list[Candidate] = []
    for candidate in sorted(candidates, key=lambda c: (c.rung.risk, c.rung.work)):
        if not kept or candidate.rung.work < kept[-1].rung.work:
            kept.append(candidate)
    return kept


def passing_prefix(
    candidates: Iterable[T], failure_of: Callable[[T], str | None]
) -> tuple[list[T], str | None]:
    """The candidates before the first that fails, and why that one did."""
    passed: list[T] = []
    for candidate in candidates:
        if failure := failure_of(candidate):
            return passed, failure
        passed.append(candidate)
    return passed, None
