"""From the fitting rows alone: every candidate policy, in the order that they are tested."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from depthc.compiler.graphs import dims
from depthc.compiler.program import Program
from depthc.fitting.augment import variations
from depthc.fitting.budget import Budget
from depthc.fitting.calibration import Calibration, exit_gate, rarity
from depthc.fitting.exits import HeadFitter
from depthc.fitting.observe import STORED_AS, observe
from depthc.fitting.selection import Candidate, safest_first
from depthc.fitting.skips import SkipSearch
from depthc.fitting.split import MIN_FIT_ROWS, Row
from depthc.fitting.subject import Subject, step_flops
from depthc.fitting.thresholds import GATE_COST_IN_BLOCKS, ExitEvidence, ladder, static_rungs
from depthc.policies.curve import Family, Point
from depthc.policies.policy import Policy
from depthc.policies.rules import Exit
from depthc.runtime.text import TextEncoder, Tokens

# Every block's stream is kept for every fitting token, so this caps both memory and time.
MAX_STORED_BYTES = 4e9
# Data with fewer tokens than this is filled up with variations of its texts.
ENOUGH_TOKENS = 60_000

_MOST_VARIATIONS_A_ROW = 8
_CALIBRATION_SHARE = 0.2
_MOST_CALIBRATION_ROWS = 800


@dataclass(frozen=True)
class Proposal:
    points: list[Point]  # The dense model, then from the safest to the boldest.
    rows_used: int


def propose(subject: Subject, rows: Sequence[Row], budget: Budget) -> Proposal:
    task, encoder, dense = subject.task, subject.encoder, subject.dense
    stored, growth = _within_memory(dense, rows)
    held = min(round(_CALIBRATION_SHARE * len(stored)), _MOST_CALIBRATION_ROWS)
    # Each part gets its own variations, so that no head has seen words of a calibration row.
    training = observe(dense, encoder, _grown(stored[held:], growth, encoder), "Running the model")
    checking = observe(dense, encoder, _grown(stored[:held], growth, encoder), "Calibrating")
    gate = exit_gate(task, training.logits)
    calibration = Calibration(task, checking.logits, gate, rarity(task, training.logits))
    depths = range(1, subject.block_count)
    heads = HeadFitter(task, training).fit(depths)
    del training

    logits = [checking.apply(head, depth) for head, depth in zip(heads, depths, strict=True)]
    evidence = calibration.evidence(heads, logits)
    exits = [Exit(depth - 1, h.cpu(), 0, gate) for h, depth in zip(heads, depths, strict=True)]
    frozen, work = Family([], exits), _block_work(subject, checking.rows)
    candidates = _candidates(frozen, evidence, work)

    adaptive = [candidate for candidate in candidates if candidate.rung.price > 0]
    expected = min(adaptive, key=lambda c: abs(c.rung.risk - budget.promise.allowance))
    gated = Policy(*expected.point.rules)
    skips = SkipSearch(subject, checking, gated, expected.rung.price).run()
    if skips.rules:
        after = _after_skips(evidence, skips.runs)
        candidates += _candidates(Family(skips.rules, exits), after, work * skips.runs, skips.risk)
    no_gates = Point(frozen, [math.inf] * len(exits))
    return Proposal([no_gates, *(c.point for c in safest_first(candidates))], len(stored))


def _candidates(
    family: Family, evidence: ExitEvidence, work: np.ndarray, added_risk: float = 0
) -> list[Candidate]:
    rungs = ladder(evidence, work, GATE_COST_IN_BLOCKS / len(work)) + static_rungs(evidence, work)
    return [Candidate(family, replace(rung, risk=rung.risk + added_risk)) for rung in rungs]


def _within_memory(dense: Program, rows: Sequence[Row]) -> tuple[Sequence[Row], float]:
    """The rows that can be stored, and how many variations to add for each."""
    bytes_a_token = len(dense.body) * dims(dense.embed.piece.stream)[2] * STORED_AS.itemsize
    room = MAX_STORED_BYTES / bytes_a_token
    totals = list(itertools.accumulate(len(tokens.ids) for _, tokens in rows))
    count = max(sum(total <= room for total in totals), MIN_FIT_ROWS)
    growth = min(ENOUGH_TOKENS, room) / totals[count - 1] - 1
    return rows[:count], float(np.clip(growth, 0, _MOST_VARIATIONS_A_ROW))


def _grown(rows: Sequence[Row], growth: float, encoder: TextEncoder) -> list[Tokens]:
    added = variations([example.text for example, _ in rows], round(growth * len(rows)))
    return [tokens for _, tokens in rows] + encoder.encode(added)


def _block_work(subject: Subject, rows: Sequence[Tokens]) -> np.ndarray:
    """[blocks, rows]: each block's share of the dense model's FLOPs on an average row.

    Thresholds do not see a row's length, so every row counts as that average one.
    """
    flops = step_flops(subject.dense_plan, rows)[1:-1]
    return np.tile(flops[:, None] / flops.sum(), len(rows))


def _after_skips(evidence: ExitEvidence, runs: np.ndarray) -> ExitEvidence:
    """An exit learns nothing from a block that most rows skip, so it is never taken."""
    usable = runs[:-1].mean(axis=1, keepdims=True) > 0.5
    return replace(evidence, risks=np.where(usable, evidence.risks, 1e6))
