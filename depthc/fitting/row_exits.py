"""Candidates in which whole rows exit early or skip a block."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from depthc.compiler.graphs import dims
from depthc.compiler.program import Program
from depthc.fitting.augment import rewordings, variations
from depthc.fitting.budget import Budget
from depthc.fitting.calibration import Calibration, exit_gate, rarity
from depthc.fitting.exits import HeadFitter
from depthc.fitting.observe import STORED_AS, Observations, observe
from depthc.fitting.products import fitting_device
from depthc.fitting.selection import Candidate
from depthc.fitting.skips import SkipSearch
from depthc.fitting.split import MIN_FIT_ROWS, Item, calibration_rows
from depthc.fitting.subject import Subject, step_flops
from depthc.fitting.teaching import checked_labels
from depthc.fitting.thresholds import ExitEvidence, ladder, static_rungs
from depthc.fitting.tuning import FIRST_HEAD_WIDTH, Tuner
from depthc.passes.pipeline import apply_policy
from depthc.policies.curve import Family
from depthc.policies.heads import LearningHead
from depthc.policies.policy import Policy
from depthc.policies.rules import Exit, Weights
from depthc.runtime.rows import Row
from depthc.training.memory import release_freed_memory

# Every block's stream is kept for every fitting token, so this caps both memory and time.
MAX_STORED_BYTES = 4e9
# Data with fewer tokens than this is filled up with variations of its texts.
ENOUGH_TOKENS = 60_000

_MOST_VARIATIONS_A_ROW = 8


@dataclass(frozen=True)
class RowExits:
    candidates: list[Candidate]
    checking: Observations  # Rows that fitted no head.
    rows_used: int


def fit_row_exits(subject: Subject, rows: Sequence[Item], budget: Budget) -> RowExits:
    task, encoder, dense = subject.task, subject.encoder, subject.dense
    stored, growth = _within_memory(dense, rows)
    held = calibration_rows(len(stored))
    truth = checked_labels(task, rows) if budget.tune else None
    # Each part gets its own variations, so that no head has seen words of a calibration row.
    training = observe(dense, encoder, _grown(subject, stored[held:], growth), "Running the model")
    fitter = HeadFitter(task, training, pairs=isinstance(rows[0][0].input, tuple))
    heads = fitter.fit(range(1, subject.block_count))
    heads = [fitter.untrained(0, FIRST_HEAD_WIDTH), *heads] if budget.tune else heads
    logits, answered = training.logits, training.rows
    del training, fitter
    release_freed_memory()

    unseen = _grown(subject, stored[:held], growth)
    if budget.tune:
        known = dict(zip(answered, logits, strict=True))
        tuner = Tuner.of(
            subject, budget, rows[held:], None if truth is None else truth[held:], known
        )
        tuner.train_first_head(heads[0])
        weights, tuned_heads = tuner.train_jointly(heads[1:])
        # The model may know these rows by heart, but not their rewordings.
        unseen += encoder.encode(rewordings(subject, stored[:held], held))
    checking = observe(dense, encoder, unseen, "Calibrating")
    calibration = Calibration(task, checking.logits, exit_gate(task, logits), rarity(task, logits))
    families = _Families(subject, calibration, checking)
    candidates = families.frozen(heads, budget.promise.allowance)
    if budget.tune:
        candidates += families.tuned(weights, [heads[0], *tuned_heads])
    return RowExits(candidates, checking, len(rows if budget.tune else stored))


@dataclass(frozen=True)
class _Families:
    """Turns heads, which sit before each of the last blocks, into candidates."""

    subject: Subject
    calibration: Calibration
    checking: Observations

    def frozen(self, heads: Sequence[LearningHead], allowance: float) -> list[Candidate]:
        """Exits alone, and then with skips where those add to them."""
        exits, evidence = self._exits(heads, self.checking)
        candidates = self._candidates(Family([], exits), evidence)
        adaptive = [candidate for candidate in candidates if candidate.rung.price > 0]
        expected = min(adaptive, key=lambda c: abs(c.rung.risk - allowance))
        gated = Policy(*expected.point.rules)
        skips = SkipSearch(self.subject, self.checking, gated, expected.rung.price).run()
        if not skips.rules:
            return candidates
        runs = np.vstack([np.ones_like(skips.runs[0]), skips.runs])[-len(exits) - 1 :]
        # After a block that most rows skip, an exit knows no more than the one before, if any.
        usable = runs[:-1].mean(axis=1, keepdims=True) > 0.5
        usable[0] = True
        after = replace(evidence, risks=np.where(usable, evidence.risks, 1e6))
        return candidates + self._candidates(Family(skips.rules, exits), after, runs, skips.risk)

    def tuned(self, weights: Sequence[Weights], heads: Sequence[LearningHead]) -> list[Candidate]:
        program = apply_policy(self.subject.captured, Policy(*weights))
        seen = observe(program, self.subject.encoder, self.checking.rows, "Calibrating")
        exits, evidence = self._exits(heads, seen)
        evidence = replace(evidence, last_risks=self.calibration.risks(seen.logits).numpy())
        return self._candidates(Family(weights, exits), evidence)

    def _exits(
        self, learned: Sequence[LearningHead], seen: Observations
    ) -> tuple[list[Exit], ExitEvidence]:
        heads = [head.finished() for head in learned]
        placed = list(enumerate(heads, start=self.subject.block_count - len(heads)))
        logits = [seen.apply(head.to(fitting_device()), depth) for depth, head in placed]
        evidence = self.calibration.evidence(heads, logits)
        gate = self.calibration.gate
        return [Exit(depth - 1, head.cpu(), 0, gate) for depth, head in placed], evidence

    def _candidates(
        self, family: Family, evidence: ExitEvidence, runs: np.ndarray | int = 1, risk: float = 0
    ) -> list[Candidate]:
        """Thresholds do not see a row's length, so every row costs what an average one does."""
        rows = self.checking.rows
        blocks = step_flops(self.subject.dense_plan, rows)[1:-1]
        shares = np.append(0, blocks / blocks.sum())[-len(family.exits) - 1 :]
        work = np.tile(shares[:, None], len(rows)) * runs
        gate_work = self.subject.gate_cost / len(blocks)
        rungs = ladder(evidence, work, gate_work) + static_rungs(evidence, work)
        return [Candidate("exits", family, replace(rung, risk=rung.risk + risk)) for rung in rungs]


def _within_memory(dense: Program, rows: Sequence[Item]) -> tuple[Sequence[Item], float]:
    """The rows that can be stored, and how many variations to add for each."""
    bytes_a_token = len(dense.body) * dims(dense.embed.piece.stream)[2] * STORED_AS.itemsize
    room = MAX_STORED_BYTES / bytes_a_token
    totals = list(itertools.accumulate(tokens.length for _, tokens in rows))
    count = max(sum(total <= room for total in totals), MIN_FIT_ROWS)
    growth = min(ENOUGH_TOKENS, room) / totals[count - 1] - 1
    return rows[:count], float(np.clip(growth, 0, _MOST_VARIATIONS_A_ROW))


def _grown(subject: Subject, rows: Sequence[Item], growth: float) -> list[Row]:
    added = variations(subject, rows, round(growth * len(rows)))
    return [row for _, row in rows] + subject.encoder.encode(added)
