"""Times several engines on the same batches, in turn, so that drift touches all alike."""

from __future__ import annotations

import time
from typing import Any, Callable, Collection, Iterable, Mapping, Sequence

import numpy as np

_WARM_UP_CALLS = 2


def time_in_turn(
    runners: Mapping[str, Callable[[Any], object]],
    feeds: Sequence[Any],
    rounds: int,
    track: Callable[[Collection[int]], Iterable[int]] = iter,
) -> dict[str, np.ndarray]:
    """Each runner's seconds for every call, shaped [rounds, feeds]."""
    names = list(runners)
    for run in runners.values():
        for feed in feeds[:_WARM_UP_CALLS]:
            run(feed)
    seconds = {name: np.empty((rounds, len(feeds))) for name in names}
    for call in track(range(rounds * len(feeds))):
        lap, index = divmod(call, len(feeds))
        first = (lap + index) % len(names)  # Rotates, so that no runner always goes first.
        for name in names[first:] + names[:first]:
            start = time.perf_counter()
            runners[name](feeds[index])
            seconds[name][lap, index] = time.perf_counter() - start
    return seconds


def with_spread(per_round: np.ndarray) -> dict[str, float]:
    """A figure's median over the rounds, and its range."""
    low, middle, high = np.percentile(per_round, [0, 50, 100]).tolist()
    return {"median": middle, "low": low, "high": high}


def latency_summary(seconds: np.ndarray, rows: int) -> dict[str, dict[str, float]]:
    return {
        "p50_ms": with_spread(1e3 * np.percentile(seconds, 50, axis=1)),
        "p95_ms": with_spread(1e3 * np.percentile(seconds, 95, axis=1)),
        "rows_per_second": with_spread(rows / seconds.sum(axis=1)),
    }


def speedup(baseline: np.ndarray, seconds: np.ndarray) -> dict[str, float]:
    """The ratio of total times. A ratio of medians would hide the rows that go deep."""
    return with_spread(baseline.sum(axis=1) / seconds.sum(axis=1))
