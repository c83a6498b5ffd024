"""Every operating point that one fit gives, from the safest to the boldest."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from depthc.policies.rules import Exit, Retry, Rule


@dataclass(frozen=True, eq=False)
class Family:
    """Policies that differ in their exits' thresholds alone."""

    fixed: Sequence[Rule]
    exits: Sequence[Exit | Retry]


@dataclass(frozen=True)
class Point:
    family: Family
    thresholds: Sequence[float]  # inf leaves an exit out, and -inf makes every row take it.

    @property
    def rules(self) -> list[Rule]:
        pairs = zip(self.family.exits, self.thresholds, strict=True)
        exits = [replace(e, threshold=t) for e, t in pairs if t != math.inf]
        return [*self.family.fixed, *exits]


@dataclass(frozen=True)
class Curve:
    points: Sequence[Point]
    # These let a later test avoid the rows that fitted the curve, without storing any of them.
    data_digest: str
    held_out: int  # How many of that data's rows fitted nothing.
