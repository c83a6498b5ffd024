"""From the fitting rows alone: every candidate policy, in the order that they are tested."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from depthc.evaluation.data import Example
from depthc.fitting.budget import Budget
from depthc.fitting.climbing import Climb
from depthc.fitting.labelling import follow_labels
from depthc.fitting.ladders import MERGED_SHARES, Ladders
from depthc.fitting.row_exits import fit_row_exits
from depthc.fitting.selection import Candidate, safest_first, worth_testing
from depthc.fitting.settling import can_settle
from depthc.fitting.split import Item, calibration_rows
from depthc.fitting.subject import Subject, step_flops
from depthc.fitting.workshop import Workshop
from depthc.policies.curve import Family, Point
from depthc.policies.policy import Policy
from depthc.runtime.tasks import Task

_IMAGES_A_CLASS = 10  # With fewer, an exit's head cannot learn the classes.
_TRIAL_FLOPS, _LEAST_TRIAL_ROWS = 5e12, 16  # Of one dense run over the rows that judge a rung.


@dataclass(frozen=True)
class Proposal:
    points: list[Point]  # The dense model, then from the safest to the boldest.
    rows_used: int
    timed: dict[str, float]  # For each kind of policy that was timed, its time over its work.


@dataclass(frozen=True)
class _Found:
    dense: Point
    candidates: list[Candidate]
    ladders: Ladders
    share_used: float  # Of the fitting rows.


def propose(
    subject: Subject, items: Sequence[Item], budget: Budget, workshop: Workshop
) -> Proposal:
    by_part = replace(subject, task=subject.task.of_parts)
    parts = _parts(subject, items)
    if _suits_row_exits(by_part, len(parts)):
        found = _with_row_exits(by_part, parts, budget)
    else:
        found = _without_row_exits(by_part, parts, subject.task, items, budget)
    timed = _timed(found.candidates, found.ladders, workshop, budget)
    slowed = (
        replace(c, rung=replace(c.rung, work=c.rung.work * timed.get(c.kind, 1)))
        for c in found.candidates
    )
    ordered = safest_first(c for c in slowed if c.rung.work < 1)
    points = [candidate.point for candidate in worth_testing(ordered, len(found.ladders.rows))]
    return Proposal([found.dense, *points], round(len(items) * found.share_used), timed)


def _suits_row_exits(subject: Subject, rows: int) -> bool:
    classes = len(getattr(subject.task, "labels", ()))
    can_learn = subject.reads_text or rows >= _IMAGES_A_CLASS * classes
    return subject.answers_rows and subject.has_one_stream and can_learn


def _with_row_exits(subject: Subject, parts: Sequence[Item], budget: Budget) -> _Found:
    exits = fit_row_exits(subject, parts, budget)
    seen, frozen = exits.checking, exits.candidates[0].family
    step = math.ceil(len(seen.rows) / _most_trial_rows(subject, parts))
    original = list(seen.logits.numpy()[::step])
    ladders = Ladders(subject, seen.rows[::step], original, budget)
    candidates = exits.candidates + _merges_beside(exits.candidates, ladders)
    dense = Point(frozen, [math.inf] * len(frozen.exits))
    return _Found(dense, candidates, ladders, exits.rows_used / len(parts))


def _without_row_exits(
    by_part: Subject, parts: Sequence[Item], task: Task, items: Sequence[Item], budget: Budget
) -> _Found:
    """The first inputs judge the rungs, and the others teach. None has parts on both sides."""
    learns = budget.tune or can_settle(by_part)
    wanted = calibration_rows(len(parts)) if learns else len(parts)
    starts = [*itertools.accumulate((len(row.parts) for _, row in items), initial=0)]
    judges = bisect.bisect_left(starts, min(wanted, _most_trial_rows(by_part, parts)))
    rows = [row for _, row in parts[: starts[judges]]]
    ladders = Ladders(by_part, rows, by_part.original_readings(rows), budget)
    labelling = functools.partial(follow_labels, task, items[judges:])
    candidates = Climb(ladders, parts[len(rows) :], labelling).candidates()
    dense = Point(Family([], []), [])
    return _Found(dense, candidates, ladders, 1 if learns else len(rows) / len(parts))


def _most_trial_rows(subject: Subject, parts: Sequence[Item]) -> int:
    flops = step_flops(subject.dense_plan, [row for _, row in parts]).sum()
    return max(int(_TRIAL_FLOPS / flops), _LEAST_TRIAL_ROWS)


def _parts(subject: Subject, items: Sequence[Item]) -> Sequence[Item]:
    """A group's label is not its parts', unless they are windows on one text."""
    if subject.task.of_parts is subject.task:
        return [(example, part) for example, row in items for part in row.parts]
    return [
        (Example(given, None, example.place), part)
        for example, row in items
        for given, part in zip(subject.task.parts(example.input), row.parts, strict=True)
    ]


def _merges_beside(exits: list[Candidate], ladders: Ladders) -> list[Candidate]:
    """Exits usually leave merging nothing to gain, so one rung is tried before the others."""
    first = list(ladders.merges(MERGED_SHARES[1:2]))
    useful = (c for c in safest_first(exits + first) if c.rung.risk <= ladders.reach)
    if not any(candidate.kind == "merge" for candidate in useful):
        return []
    return [*first, *ladders.merges(MERGED_SHARES[:1] + MERGED_SHARES[2:])]


def _timed(
    candidates: Sequence[Candidate], ladders: Ladders, workshop: Workshop, budget: Budget
) -> dict[str, float]:
    """FLOPs do not compare across kinds. So where several are in the running, each is timed."""
    running = [c for c in safest_first(candidates) if c.rung.risk <= ladders.reach]
    kinds = dict.fromkeys(candidate.kind for candidate in running)
    if len(kinds) < 2 or not workshop.has_clock:
        return {}
    aim, timed = budget.promise.allowance * (1 if budget.promise.max_drop is None else 4), {}
    for kind in kinds:
        own = min((c for c in running if c.kind == kind), key=lambda c: abs(c.rung.risk - aim))
        gain = workshop.gain(
            workshop.build(Policy(*own.point.rules)), ladders.rows, budget.batch_size
        )
        timed[kind] = 1 / (gain * own.rung.work)
    return timed
