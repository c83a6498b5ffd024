"""A promise about each next token, and its test."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import stats

from depthc.evaluation.language.likelihood import Scored
from depthc.evaluation.promise import Promise


def worst_loss(promise: Promise, scored: Sequence[Scored], original: Sequence[Scored]) -> float:
    """An upper confidence bound, from Student's t over windows.

    The tokens of a window are far from independent, so counting them would prove too much.
    """

    def lost(ours: Scored, theirs: Scored) -> int:
        if promise.max_drop is None:
            return int((ours.picks != theirs.picks).sum())
        return int((theirs.picks == ours.tokens).sum() - (ours.picks == ours.tokens).sum())

    losses, sizes = np.array(list(map(lost, scored, original))), [len(s.tokens) for s in scored]
    rate = losses.sum() / sum(sizes)
    error = stats.sem(losses - rate * np.array(sizes)) / np.mean(sizes)
    return float(rate + stats.t.ppf(promise.confidence, len(sizes) - 1) * error)


def verdict(promise: Promise, scored: Sequence[Scored], original: Sequence[Scored]) -> str:
    """As `Promise.verdict`. One window has no spread to judge by."""
    if len(scored) < 2:
        return "unclear"
    losses = (worst_loss(replace(promise, confidence=c), scored, original) for c in (0.5, 0.05))
    return promise.judged(*losses)
