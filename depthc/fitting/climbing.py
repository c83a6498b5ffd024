"""Which ladders to climb, and which to tune for, where a model has no exits for whole rows."""

from __future__ import annotations

import copy
import itertools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from depthc.fitting.damage import least_needed
from depthc.fitting.imitation import BatchOf, grown_lessons, imitate
from depthc.fitting.labelling import follow_words
from depthc.fitting.ladders import Ladders
from depthc.fitting.selection import Candidate, in_known_order, safest_first
from depthc.fitting.settling import HEAD_TOKENS, can_settle, fit_token_exits, settling_depths
from depthc.fitting.split import Item
from depthc.fitting.tuning import stage_tokens
from depthc.runtime.tasks import Tagger
from depthc.training.lessons import Batch, Lessons

_TUNED_WORK = 0.5
_TUNED_DROPS = (0.33, 0.67)  # The least and the most of the blocks that a step leaves out.
_TUNED_SHARES = (0.12, 0.06, 0.03)  # Of the tokens. The blocks learn under the middle one.
# A second pass runs the same weights on every token, so they learn that too.
_UNMERGED_STEPS = 0.25


@dataclass(frozen=True)
class Climb:
    ladders: Ladders
    items: Sequence[Item]
    follow_labels: Callable[[Lessons], None]

    def candidates(self) -> list[Candidate]:
        subject, ladders = self.ladders.subject, self.ladders
        order, again = itertools.tee(least_needed(subject, ladders.rows))
        found = [*ladders.chains(order), *ladders.merges()]
        if can_settle(subject):
            exits, firsts = fit_token_exits(subject, self._lessons), settling_depths(subject)[:3]
            found += in_known_order(ladders.settled(exits))
            if self.ladders.budget.tune:
                exits = copy.deepcopy(exits)
                tuned = self._tuned(
                    exits, lambda rows, rng: Batch(rows, settles_from=rng.choice(firsts))
                )
                found += in_known_order(tuned.settled(exits))
        elif self.ladders.budget.tune and self._merging_leads(found):
            tuned = self._tuned(
                [ladders.merge(_TUNED_SHARES[1])],
                lambda rows, rng: Batch(rows, merges=rng.random() > _UNMERGED_STEPS),
            )
            found += tuned.merges(_TUNED_SHARES)
        elif self.ladders.budget.tune:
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

    def _tuned(self, rules: Sequence[Any], batch_of: BatchOf) -> Ladders:
        subject, checkpoints = self.ladders.subject, self.ladders.budget.checkpoints
        weights = imitate(
            subject, rules, self._lessons, self._tokens / _TUNED_WORK, checkpoints, batch_of
        )
        return replace(self.ladders, weights=weights)

    @cached_property
    def _tokens(self) -> float:
        return stage_tokens(self.ladders.subject, self.ladders.rows)

    @cached_property
    def _lessons(self) -> Lessons:
        tokens = self._tokens if self.ladders.budget.tune else HEAD_TOKENS
        lessons = grown_lessons(self.ladders.subject, self.items, tokens)
        promise, task = self.ladders.budget.promise, self.ladders.subject.task
        if self.ladders.budget.tune and promise.max_drop is not None:
            self.follow_labels(lessons)
        if isinstance(task, Tagger) and promise.min_agreement is None:
            follow_words(task, lessons)
        return lessons
