"""From the fitting rows alone: every candidate policy, in the order that they are tested."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from depthc.backends.target import Target
from depthc.compiler.graphs import dims
from depthc.compiler.program import Program
from depthc.evaluation.promise import Promise
from depthc.fitting.augment import variations
from depthc.fitting.exits import ExitFitter
from depthc.fitting.observe import STORED_AS, Observations, observe
from depthc.fitting.selection import Candidate, Family, safest_first
from depthc.fitting.skips import SkipSearch
from depthc.fitting.split import MIN_FIT_ROWS, Row
from depthc.fitting.thresholds import GATE_COST_IN_BLOCKS, ExitEvidence, Point, ladder
from depthc.passes.pipeline import apply_policy
from depthc.policies.policy import Policy
from depthc.runtime.classifier import Classifier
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
    candidates: list[Candidate]  # The dense model, then from the safest to the boldest.
    rows_used: int


def propose(
    captured: Program,
    encoder: TextEncoder,
    classifier: Classifier,
    rows: Sequence[Row],
    promise: Promise,
) -> Proposal:
    dense = apply_policy(captured, Policy())
    rows, growth = _within_memory(dense, rows)
    held = min(round(_CALIBRATION_SHARE * len(rows)), _MOST_CALIBRATION_ROWS)
    # Each part gets its own variations, so that no head has seen words of a calibration row.
    training = observe(dense, encoder, _grown(rows[held:], growth, encoder), "Running the model")
    calibration = observe(dense, encoder, _grown(rows[:held], growth, encoder), "Calibrating")
    exits, evidence = ExitFitter(classifier, training, calibration).fit()
    del training

    work = _block_work(dense, calibration)
    gate_work = GATE_COST_IN_BLOCKS / len(work)
    exits_only = Family([], exits)
    points = ladder(evidence, work, gate_work)
    candidates = [Candidate(exits_only, point) for point in points]

    expected = min(points, key=lambda point: abs(point.risk - promise.allowance))
    gated = exits_only.policy(expected.thresholds)
    skips = SkipSearch(captured, encoder, classifier, calibration, gated, expected.price).run()
    if skips.rules:
        family = Family(skips.rules, exits)
        for point in ladder(_after_skips(evidence, skips.runs), work * skips.runs, gate_work):
            candidates.append(Candidate(family, replace(point, risk=point.risk + skips.risk)))
    no_gates = Candidate(exits_only, Point(np.full(len(exits), np.inf), np.inf, 0, 0))
    return Proposal([no_gates, *safest_first(candidates)], len(rows))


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


def _block_work(dense: Program, observed: Observations) -> np.ndarray:
    """[blocks, rows]: each block's share of the dense model's FLOPs on an average row.

    Thresholds do not see a row's length, so every row counts as that average one.
    """
    length = np.mean([len(row.ids) for row in observed.rows])
    flops = np.array([step.cost.at(length, length) for step in Target().plan(dense)[1:-1]])
    return np.tile(flops[:, None] / flops.sum(), len(observed.rows))


def _after_skips(evidence: ExitEvidence, runs: np.ndarray) -> ExitEvidence:
    """An exit learns nothing from a block that most rows skip, so it is never taken."""
    usable = runs[:-1].mean(axis=1, keepdims=True) > 0.5
    return replace(evidence, risks=np.where(usable, evidence.risks, 1e6))
