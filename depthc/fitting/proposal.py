"""From the fitting rows alone: every candidate policy, in the order that they are tested."""

from __future__ import annotations

import copy
import functools
import itertools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from depthc.evaluation.data import Example
from depthc.fitting.budget import Budget
from depthc.fitting.damage import least_needed
from depthc.fitting.imitation import grown_lessons, imitate
from depthc.fitting.labelling import follow_labels
from depthc.fitting.ladders import MERGED_SHARES, Ladders, within_reach
from depthc.fitting.row_exits import fit_row_exits
from depthc.fitting.selection import Candidate, safest_first, worth_testing
from depthc.fitting.settling import HEAD_TOKENS, can_settle, fit_token_exits, settling_depths
from depthc.fitting.split import Item, calibration_rows
from depthc.fitting.subject import Subject, step_flops
from depthc.fitting.tuning import stage_tokens
from depthc.fitting.workshop import Workshop
from depthc.policies.curve import Family, Point
from depthc.policies.policy import Policy
from depthc.training.lessons import Batch, Lessons

_IMAGES_A_CLASS = 10  # With fewer, an exit's head cannot learn the classes.
_TRIAL_FLOPS, _LEAST_TRIAL_ROWS = 5e12, 16  # Of one dense run over the rows that judge a rung.
_TUNED_WORK = 0.5
_TUNED_DROPS = (0.33, 0.67)  # The least and the most of the blocks that a step leaves out.


@dataclass(frozen=True)
class Proposal:
    points: list[Point]  # The dense model, then from the safest to the boldest.
    rows_used: int
    timed: dict[str, float]  # For each kind of policy that was timed, its time over its work.


def propose(
    subject: Subject, items: Sequence[Item], budget: Budget, workshop: Workshop
) -> Proposal:
    count, reach = len(items), within_reach(budget.promise)
    whole, task = items, subject.task
    items, subject = _parts(subject, items), replace(subject, task=subject.task.of_parts)
    flops = step_flops(subject.dense_plan, [row for _, row in items]).sum()
    most, dense = max(int(_TRIAL_FLOPS / flops), _LEAST_TRIAL_ROWS), Point(Family([], []), [])
    enough = subject.reads_text or len(items) >= _IMAGES_A_CLASS * len(
        getattr(subject.task, "labels", ())
    )
    if subject.answers_rows and subject.has_one_stream and enough:
        exits = fit_row_exits(subject, items, budget)
        seen, candidates = exits.checking, exits.candidates
        step = math.ceil(len(seen.rows) / most)
        ladders = Ladders(subject, seen.rows[::step], list(seen.logits.numpy()[::step]), reach)
        candidates += _merges_beside(candidates, ladders)
        dense = Point(frozen := candidates[0].family, [math.inf] * len(frozen.exits))
        count = round(count * exits.rows_used / len(items))
    else:
        learns = budget.tune or can_settle(subject)
        held = min(most, calibration_rows(len(items)) if learns else len(items))
        # No input may have some of its parts on each side.
        others = whole[
            sum(
                n < held for n in itertools.accumulate((len(r.parts) for _, r in whole), initial=0)
            ) :
        ]
        held = len(items) - sum(len(row.parts) for _, row in others)
        rows = [row for _, row in items[:held]]
        ladders = Ladders(subject, rows, subject.original_readings(rows), reach)
        candidates = _Climb(
            ladders, items[held:], budget, functools.partial(follow_labels, task, others)
        ).candidates()
        count = count if learns else round(count * held / len(items))
    timed = _timed(candidates, ladders, workshop, budget)
    slowed = (
        replace(c, rung=replace(c.rung, work=c.rung.work * timed.get(c.kind, 1)))
        for c in candidates
    )
    chosen = worth_testing(safest_first(c for c in slowed if c.rung.work < 1), len(ladders.rows))
    return Proposal([dense, *(candidate.point for candidate in chosen)], count, timed)


def _parts(subject: Subject, items: Sequence[Item]) -> Sequence[Item]:
    """A group's label is not its parts'."""
    if subject.task.of_parts is subject.task:
        return items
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


@dataclass(frozen=True)
class _Climb:
    """For a model with no exits for whole rows."""

    ladders: Ladders
    items: Sequence[Item]
    budget: Budget
    follow_labels: Callable[[Lessons], None]

    def candidates(self) -> list[Candidate]:
        subject, ladders = self.ladders.subject, self.ladders
        order, again = itertools.tee(least_needed(subject, ladders.rows))
        found = [*ladders.chains(order), *ladders.merges()]
        if can_settle(subject):
            exits, firsts = fit_token_exits(subject, self._lessons), settling_depths(subject)[:3]
            found += ladders.settled(exits)
            if self.budget.tune:
                exits = copy.deepcopy(exits)
                tuned = self._tuned(
                    exits, lambda rows, rng: Batch(rows, settles_from=rng.choice(firsts))
                )
                found += tuned.settled(exits)
        elif self.budget.tune and self._merging_leads(found):
            found += self._tuned([ladders.merge(MERGED_SHARES[2])]).merges()
        elif self.budget.tune:
            least, most = (max(1, round(share * subject.block_count)) for share in _TUNED_DROPS)
            gone = list(again)

            def dropping(rows: list[int], rng: random.Random) -> Batch:
                return Batch(rows, dropped=frozenset(gone[: rng.randint(least, most)]))

            found += self._tuned([], dropping).chains(gone)
        return found

    def _merging_leads(self, found: Sequence[Candidate]) -> bool:
        """Texts are short, so merging seldom saves their time as it saves their FLOPs."""
        nearest = min(safest_first(found), key=lambda c: abs(c.rung.work - _TUNED_WORK))
        return nearest.kind == "merge" and not self.ladders.subject.reads_text

    def _tuned(self, rules: Sequence[Any], *batch_of: Any) -> Ladders:
        subject, checkpoints = self.ladders.subject, self.budget.checkpoints
        weights = imitate(
            subject, rules, self._lessons, self._tokens / _TUNED_WORK, checkpoints, *batch_of
        )
        return replace(self.ladders, weights=weights)

    @cached_property
    def _tokens(self) -> float:
        return stage_tokens(self.ladders.subject, self.ladders.rows)

    @cached_property
    def _lessons(self) -> Lessons:
        tokens = self._tokens if self.budget.tune else HEAD_TOKENS
        lessons = grown_lessons(self.ladders.subject, self.items, tokens)
        if self.budget.tune and self.budget.promise.max_drop is not None:
            self.follow_labels(lessons)
        return lessons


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
