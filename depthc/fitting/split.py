"""Divides the data into rows that fit and rows that test. No row does both."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from depthc.errors import DataError
from depthc.evaluation.data import Example
from depthc.evaluation.promise import Promise
from depthc.fitting.budget import Budget
from depthc.runtime.text import TextEncoder, Tokens

MIN_FIT_ROWS = 32

# A holdout this many times the least that can pass leaves room for some answers to change.
_ROOM = 3.4
_HOLDOUT_SHARE = 0.125
_LARGE_HOLDOUT = 4_000

Row = tuple[Example, Tokens]


@dataclass(frozen=True)
class Split:
    fit: list[Row]
    holdout: list[Row]
    repeats: int  # Rows left out because the model would see them as an earlier one.


def split_rows(budget: Budget, encoder: TextEncoder) -> Split:
    """Repeats count once: they would let the test pass on rows that it had fitted or counted."""
    seen: set[tuple[int, ...]] = set()
    holdout = _distinct(budget.holdout or [], encoder, seen)
    fit = _distinct(budget.data, encoder, seen)
    repeats = len(budget.data) + len(budget.holdout or []) - len(fit) - len(holdout)
    _check_enough(budget, len(fit), len(holdout), repeats)
    fit = [fit[index] for index in np.random.default_rng(0).permutation(len(fit))]
    if budget.holdout is None:
        size = _holdout_size(budget.promise, len(fit))
        holdout, fit = fit[:size], fit[size:]
    return Split(fit, holdout, repeats)


def roomy_holdout(promise: Promise) -> int:
    """A holdout size at which the test leaves room for a real gain."""
    at_95 = Promise(promise.min_agreement, promise.max_drop, max(promise.confidence, 0.95))
    return round(_ROOM * at_95.rows_needed)


def _holdout_size(promise: Promise, rows: int) -> int:
    wanted = max(roomy_holdout(promise), min(round(_HOLDOUT_SHARE * rows), _LARGE_HOLDOUT))
    return max(promise.rows_needed, min(wanted, rows // 2))


def _distinct(
    examples: Sequence[Example], encoder: TextEncoder, seen: set[tuple[int, ...]]
) -> list[Row]:
    rows = []
    for example, tokens in zip(examples, encoder.encode([e.text for e in examples]), strict=True):
        if (key := tuple(tokens.ids)) not in seen:
            seen.add(key)
            rows.append((example, tokens))
    return rows


def _check_enough(budget: Budget, fit: int, holdout: int, repeats: int) -> None:
    promise, needed = budget.promise, budget.promise.rows_needed
    counted = f" ({repeats} repeated rows count once)" if repeats else ""
    advice = (
        f"About {roomy_holdout(promise)} held-out rows leave room for a gain. Add rows, or ask "
        "for less agreement or confidence."
    )
    if budget.holdout is None and fit < needed + MIN_FIT_ROWS:
        raise DataError(
            f"Too few rows to promise {promise}: the data has {fit}{counted}, and needs at least "
            f"{needed + MIN_FIT_ROWS} ({needed} to test on, {MIN_FIT_ROWS} to fit). {advice}"
        )
    if budget.holdout is not None and holdout < needed:
        raise DataError(
            f"Too few rows to promise {promise}: the holdout has {holdout}{counted}, and needs "
            f"at least {needed}. {advice}"
        )
    if fit < MIN_FIT_ROWS:
        raise DataError(
            f"Too few rows to fit on: the data has {fit} that are not in the holdout{counted}, "
            f"and needs at least {MIN_FIT_ROWS}."
        )
