"""The figures of a search: accuracies with their intervals, and what the chosen paths look like."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from scipy import stats

from depthc.searching.edits import Path

_CONFIDENCE = 0.95

Shares = Mapping[str, Sequence[float]]  # By name, how right each input was, from 0 to 1.


def interval(shares: Sequence[float]) -> list[float]:
    """Exact where each input is right or wrong, and otherwise Student's t."""
    if set(shares) <= {0, 1}:
        found = stats.binomtest(round(sum(shares)), len(shares)).proportion_ci(_CONFIDENCE)
    elif len(shares) > 1:
        margin = stats.t.ppf((1 + _CONFIDENCE) / 2, len(shares) - 1) * stats.sem(shares)
        found = fmean(shares) - margin, fmean(shares) + margin
    else:
        found = 0, 1
    return np.clip(found, 0, 1).tolist()


def with_intervals(name: str, shares: Shares) -> dict[str, Any]:
    return {
        name: {key: fmean(own) for key, own in shares.items()},
        f"{name}_intervals": {key: interval(own) for key, own in shares.items()},
    }


def usage(paths: Sequence[Path], block_count: int) -> dict[str, Any]:
    turns = np.array([np.bincount(path, minlength=block_count) for path in paths])
    return {
        "depths": np.bincount(turns.sum(1)).tolist(),
        "unique_depths": np.bincount((turns > 0).sum(1)).tolist(),
        **_depths(paths),
        "skip_rate": (turns == 0).mean(0).tolist(),
        "repeat_rate": (turns > 1).mean(0).tolist(),
        "entropy": float(stats.entropy(turns.sum(0))),
        "most_entropy": math.log(block_count),
    }


def changes(
    before: Sequence[float], after: Sequence[float], paths: Sequence[Path], block_count: int
) -> dict[str, Any]:
    """From the untouched path to the chosen one. An input is right if at least half of it is."""
    names = ("wrong", "right")
    kinds = [f"{names[a >= 0.5]}_to_{names[b >= 0.5]}" for a, b in zip(before, after, strict=True)]
    found = {}
    for kind in (f"{first}_to_{second}" for first in names[::-1] for second in names[::-1]):
        own = [path for path, other in zip(paths, kinds, strict=True) if other == kind]
        shorter = sum(len(path) < block_count for path in own)
        found[kind] = {"inputs": len(own), "shorter": shorter, **_depths(own)}
    return found


def by_level(
    levels: Sequence[str | None], shares: Shares, paths: Sequence[Path]
) -> dict[str, dict[str, Any]]:
    found = {}
    for level in sorted({level for level in levels if level is not None}):
        places = [place for place, own in enumerate(levels) if own == level]
        accuracy = {name: fmean(own[place] for place in places) for name, own in shares.items()}
        depths = _depths([paths[place] for place in places])
        found[level] = {"inputs": len(places), "accuracy": accuracy, **depths}
    return found


def _depths(paths: Sequence[Path]) -> dict[str, float | None]:
    return {
        "mean_depth": fmean(map(len, paths)) if paths else None,
        "mean_unique_depth": fmean(len(set(path)) for path in paths) if paths else None,
    }
