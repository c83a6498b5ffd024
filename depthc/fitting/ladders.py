"""Candidates that need a run of their own to be judged: chains, merged tokens, settled tokens.

Each kind is climbed from its safest rung, until the answers have changed beyond any hope.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from depthc.backends.target import Target
from depthc.compiler.graphs import dims
from depthc.compiler.tokenwise import position_read
from depthc.errors import PolicyError
from depthc.evaluation.running import READINGS, work_done
from depthc.fitting.budget import Budget
from depthc.fitting.calibration import Calibration, exit_gate, rarity
from depthc.fitting.damage import least_needed
from depthc.fitting.selection import Candidate
from depthc.fitting.settling import settling_depths
from depthc.fitting.subject import Subject
from depthc.fitting.thresholds import ExitEvidence, Rung, ladder, static_rungs
from depthc.passes.pipeline import apply_policy
from depthc.policies.curve import Family, Point
from depthc.policies.gates import ChanceMargin, Margin
from depthc.policies.policy import Policy
from depthc.policies.rules import LEAST_KEPT, Chain, Exit, Merge, Retry, Rule
from depthc.runtime.rows import Row

MERGED_SHARES = (0.5, 0.25, 0.12, 0.06)  # Of the tokens, left in the last block.
_DROPPED_SHARES = np.arange(1, 10) / 12  # Of the blocks.
_THRESHOLDS = (6, 4.5, 3)  # At the first exit.
_LAST_THRESHOLD = 0.25  # As a share of the first. Deeper heads are more often right when unsure.
_BEFORE_MERGING = 1 / 3  # The share of a block's work that comes before its tokens are merged.
# By depth in the span. Early attention says little about what the answer will rest on.
_FOCUS = (0.15, 0.55), (0.05, 0.9)
_LEAST_MERGED = 32  # Tokens in a call. With fewer, its time goes to reading weights.
_RETRIED = 0.1  # How many more changed answers a second pass can make good.


@dataclass(frozen=True)
class Ladders:
    subject: Subject
    rows: Sequence[Row]  # These fit nothing.
    original: Sequence[Any]  # Its readings of them.
    budget: Budget
    weights: Sequence[Rule] = ()

    @property
    def reach(self) -> float:
        """The most risk that could still pass. A metric falls far less than agreement does."""
        promise = self.budget.promise
        return 3 * promise.allowance + (0.05 if promise.max_drop is None else 0.2)

    def chains(self, order: Iterable[int] | None = None) -> Iterator[Candidate]:
        blocks, gone = range(self.subject.block_count), list[int]()
        order = iter(least_needed(self.subject, self.rows) if order is None else order)
        for count in sorted(
            set((_DROPPED_SHARES * len(blocks)).round().tolist()) - {0, len(blocks)}
        ):
            gone += itertools.islice(order, int(count) - len(gone))
            family = Family([*self.weights, Chain(b for b in blocks if b not in gone)], [])
            risk = self._risk(self._run(Point(family, []))[READINGS])
            yield self._candidate("chain", Point(family, []), risk, 1 - self._flops[gone].sum())
            if risk > self.reach:
                return

    def merges(self, shares: Sequence[float] = MERGED_SHARES) -> Iterator[Candidate]:
        """Where the answer is a row's logits, with a second pass for the rows that end unsure."""
        tokens = self.budget.batch_size * np.mean([row.length for row in self.rows])
        if self.subject.reads_text and tokens < _LEAST_MERGED:
            return
        retries = self.subject.answers_rows and self.subject.has_one_stream
        for rule in filter(None, map(self.merge, shares)):
            point = Point(Family([*self.weights, rule], []), [])
            try:
                readings = self._run(point)[READINGS]
            except PolicyError:  # This model's tokens cannot be merged.
                return
            after = np.array(rule.keep)
            kept = _BEFORE_MERGING * np.append(1, after[:-1]) + (1 - _BEFORE_MERGING) * after
            risk, work = self._risk(readings), 1 - self._flops[rule.blocks] @ (1 - kept)
            yield from (
                self._retried(point, readings, work)
                if retries
                else [self._candidate("merge", point, risk, work)]
            )
            if risk > self.reach + _RETRIED * retries:
                return

    def merge(self, share: float) -> Merge | None:
        """In the stack of tokens that costs the most, from its second block."""
        captured = self.subject.captured
        edges = [0, *(bridge.first for bridge in captured.bridges), self.subject.block_count]
        spans = [
            range(a + 1, b)
            for a, b in itertools.pairwise(edges)
            if len(dims(captured.stream_at(a))) == 3
        ]
        if not spans:
            return None
        span = max(spans, key=lambda span: self._flops[span].sum())
        rule = Merge(span, share, np.interp(np.linspace(0, 1, len(span)), *_FOCUS).tolist())
        if position_read(captured.head.piece) == 0 and not captured.bridges:
            rule.keep[-1] = LEAST_KEPT  # Nothing reads the others again.
        return rule

    def settled(self, exits: Sequence[Exit]) -> Iterator[Candidate]:
        """A ladder of thresholds for each depth at which the exits may start."""
        family, subject = Family(self.weights, exits), self.subject
        dense = work_done(subject.dense_plan, {}, self.rows)[1].sum()
        for first in reversed(settling_depths(subject)):
            closed = sum(rule.after + 1 < first for rule in exits)
            falling = np.linspace(1, _LAST_THRESHOLD, len(exits) - closed)
            for threshold in _THRESHOLDS:
                point = Point(family, [math.inf] * closed + (threshold * falling).tolist())
                outputs = self._run(point)
                paths, flops = work_done(Target().plan(self._program(point)), outputs, self.rows)
                gates = (
                    subject.gate_cost * (np.mean([*map(len, paths)]) - first) / subject.block_count
                )
                risk = self._risk(outputs[READINGS])
                yield self._candidate("settle", point, risk, flops.sum() / dense + gates)
                if risk > self.reach:
                    break

    def _retried(self, cheap: Point, readings: Sequence[Any], work: float) -> list[Candidate]:
        task, original = self.subject.task, _logits(self.original)
        gate = exit_gate(task, original)
        if isinstance(gate, Margin) and original.shape[1] > 2:  # With two, the order is the same.
            gate = ChanceMargin()
        judge = Calibration(task, original, gate, rarity(task, original))
        logits = _logits(readings)
        evidence = ExitEvidence(judge.gate(logits)[None].numpy(), judge.risks(logits)[None].numpy())
        if self.weights:
            evidence = replace(evidence, last_risks=judge.risks(self._every_block).numpy())
        passes = np.tile([[work], [1]], len(logits))
        rungs = ladder(evidence, passes, 0) + static_rungs(evidence, passes)
        family = Family(cheap.family.fixed, [Retry(0, judge.gate)])
        return [
            Candidate("merge", family, rung) for rung in rungs if rung.thresholds[0] != math.inf
        ]

    def _candidate(self, kind: str, point: Point, risk: float, work: float) -> Candidate:
        # Of two that change no answer here, the one that does less is the bolder.
        risk += max(0, 1 - work) / (2 * len(self.rows))
        return Candidate(kind, point.family, Rung(np.array(point.thresholds), 0, risk, float(work)))

    def _risk(self, readings: Sequence[Any]) -> float:
        scoring = self.subject.scoring
        return scoring.distance(*(scoring.answers(self.rows, r) for r in (self.original, readings)))

    def _program(self, point: Point) -> Any:
        return apply_policy(self.subject.captured, Policy(*point.rules))

    def _run(self, point: Point) -> dict[str, Any]:
        subject = self.subject
        return subject.interpret(
            self._program(point), self.rows, "Trying a policy", subject.task, True
        )

    @cached_property
    def _every_block(self) -> torch.Tensor:
        return _logits(self._run(Point(Family(self.weights, []), []))[READINGS])

    @cached_property
    def _flops(self) -> np.ndarray:
        return self.subject.block_flops(self.rows)


def _logits(readings: Sequence[Any]) -> torch.Tensor:
    return torch.from_numpy(np.asarray(readings))
