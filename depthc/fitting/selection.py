"""Chooses an operating point on the holdout, in a way that keeps the test's guarantee.

The candidates are ordered before the holdout is read, and testing stops at the first failure. A
point that breaks the promise can then be chosen only if the first such point passes its own test,
so many candidates cost no more confidence than one (fixed-sequence testing).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from depthc.fitting.thresholds import Rung
from depthc.policies.curve import Family, Point

_CLEARLY_FASTER = 0.9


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


def in_known_order(ladder: Iterable[Candidate]) -> list[Candidate]:
    """Of one family, each a little safer than any whose thresholds are all as low or lower.

    A sample's noise can make the bolder one look as safe. It would then push the other off the
    curve, and leave nothing near it to fall back on if it fails its test.
    """
    found: list[Candidate] = []
    for candidate in sorted(ladder, key=lambda c: c.rung.work):
        own = candidate.rung
        bolder = (c.rung for c in found if (c.rung.thresholds <= own.thresholds).all())
        risk = min([own.risk, *(math.nextafter(rung.risk, -math.inf) for rung in bolder)])
        found.append(replace(candidate, rung=replace(own, risk=max(risk, 0))))
    return found


def worth_testing(ordered: Sequence[Candidate], rows: int) -> list[Candidate]:
    """Without those that are no safer than a faster one of another kind, as far as `rows` tell.

    Testing stops at the first failure, so each of them would be a chance to lose the better one.
    """

    def is_matched(slow: Candidate, fast: Candidate) -> bool:
        noise = math.sqrt(fast.rung.risk / rows)
        is_like = slow.kind != fast.kind and fast.rung.risk - slow.rung.risk < noise
        return is_like and fast.rung.work < _CLEARLY_FASTER * slow.rung.work

    return [c for n, c in enumerate(ordered) if not any(is_matched(c, b) for b in ordered[n + 1 :])]


def passing_prefix[T](
    candidates: Iterable[T], failure_of: Callable[[T], str | None]
) -> tuple[list[T], str | None]:
    """The candidates before the first that fails, and why that one did."""
    passed: list[T] = []
    for candidate in candidates:
        if failure := failure_of(candidate):
            return passed, failure
        passed.append(candidate)
    return passed, None
