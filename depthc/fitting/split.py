"""Divides the data into rows that fit and rows that test. No row does both."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from depthc.errors import DataError
from depthc.evaluation.data import Example
from depthc.evaluation.promise import Promise
from depthc.fitting.budget import Budget
from depthc.fitting.subject import Subject
from depthc.policies.curve import Curve

MIN_FIT_ROWS = 32

# A holdout this many times the least that can pass leaves room for some answers to change.
_ROOM = 3.4
_HOLDOUT_SHARE = 0.125
_CALIBRATION_SHARE, _MOST_CALIBRATION_ROWS = 0.2, 800
_LARGE_HOLDOUT = 4_000

_TRAINING_HOLDOUT = 2_000
_LEAST_TRAINING_ROWS = 16

Item = tuple[Example, Any]  # With its Row.


@dataclass(frozen=True)
class Split:
    fit: list[Item]
    holdout: list[Item]
    repeats: int  # Rows left out because the model would see them as an earlier one.
    # For a curve, so that a later test can avoid the rows that fitted it.
    data_digest: str = ""
    held_out_of_data: int = 0  # 0 where the holdout was given apart.


def split_rows(budget: Budget, subject: Subject) -> Split:
    promise = budget.promise
    if budget.curve is not None:
        split = _unseen_by(budget.curve, budget.holdout or budget.data, subject)
    else:
        split = _split(budget.data, budget.holdout, subject, lambda n: _holdout_size(promise, n))
    _check_enough(budget, split)
    return split


def split_for_training(
    data: Sequence[Example], holdout: Sequence[Example] | None, subject: Subject
) -> Split:
    split = _split(data, holdout, subject, lambda rows: min(rows // 10, _TRAINING_HOLDOUT))
    if len(split.fit) < _LEAST_TRAINING_ROWS:
        raise DataError(
            f"Too few rows to train on: {len(split.fit)} are left without the holdout and "
            f"{split.repeats} repeats, and at least {_LEAST_TRAINING_ROWS} are needed."
        )
    return split


def _split(
    data: Sequence[Example],
    holdout: Sequence[Example] | None,
    subject: Subject,
    holdout_size: Callable[[int], int],
) -> Split:
    """Repeats count once: they would let the test pass on rows that it had fitted or counted."""
    held = _distinct(holdout or [], subject)
    own = _distinct(data, subject)
    fit = _shuffled([row for key, row in own.items() if key not in held])
    repeats = len(data) + len(holdout or []) - len(fit) - len(held)
    size = holdout_size(len(fit)) if holdout is None else 0
    return Split(fit[size:], [*held.values(), *fit[:size]], repeats, _digest(own), size)


def _unseen_by(curve: Curve, examples: Sequence[Example], subject: Subject) -> Split:
    """All of the rows, unless they are the data that fitted the curve: then its holdout."""
    own = _distinct(examples, subject)
    rows = _shuffled(list(own.values()))
    if _digest(own) == curve.data_digest:
        rows = rows[: curve.held_out]
    if not rows:
        raise DataError("All of these rows fitted the curve. Test it on its holdout, or new rows.")
    return Split([], rows, len(examples) - len(own), curve.data_digest, curve.held_out)


def _shuffled(rows: list[Item]) -> list[Item]:
    return [rows[index] for index in np.random.default_rng(0).permutation(len(rows))]


def _digest(rows: Iterable[Hashable]) -> str:
    return hashlib.sha256(repr(list(rows)).encode()).hexdigest()[:32]


def calibration_rows(fitting: int) -> int:
    """How many of the fitting rows train nothing, and put the candidates in order."""
    return min(round(_CALIBRATION_SHARE * fitting), _MOST_CALIBRATION_ROWS)


def roomy_holdout(promise: Promise) -> int:
    """A holdout size at which the test leaves room for a real gain."""
    at_95 = Promise(promise.min_agreement, promise.max_drop, max(promise.confidence, 0.95))
    return round(_ROOM * at_95.rows_needed)


def _holdout_size(promise: Promise, rows: int) -> int:
    wanted = max(roomy_holdout(promise), min(round(_HOLDOUT_SHARE * rows), _LARGE_HOLDOUT))
    return max(promise.rows_needed, min(wanted, rows // 2, rows - MIN_FIT_ROWS))


def _distinct(examples: Sequence[Example], subject: Subject) -> dict[Hashable, Item]:
    rows: dict[Hashable, Item] = {}
    if not examples:
        return rows
    for example, tokens in zip(examples, subject.encode(examples), strict=True):
        rows.setdefault(tokens.key, (example, tokens))
    return rows


def _check_enough(budget: Budget, split: Split) -> None:
    promise, needed = budget.promise, budget.promise.rows_needed
    fit, holdout, repeats = len(split.fit), len(split.holdout), split.repeats
    fits = budget.curve is None
    counted = f" ({repeats} repeated rows count once)" if repeats else ""
    advice = (
        f"About {roomy_holdout(promise)} held-out rows leave room for a gain. Add rows, or ask "
        "for less agreement or confidence."
    )
    if fits and budget.holdout is None and fit + holdout < needed + MIN_FIT_ROWS:
        raise DataError(
            f"Too few rows to promise {promise}: the data has {fit + holdout}{counted}, and needs "
            f"at least {needed + MIN_FIT_ROWS} ({needed} to test on, {MIN_FIT_ROWS} to fit). "
            f"{advice}"
        )
    if holdout < needed:
        raise DataError(
            f"Too few rows to promise {promise}: the holdout has {holdout}{counted}, and needs "
            f"at least {needed}. {advice}"
        )
    if fits and fit < MIN_FIT_ROWS:
        raise DataError(
            f"Too few rows to fit on: the data has {fit} that are not in the holdout{counted}, "
            f"and needs at least {MIN_FIT_ROWS}."
        )
