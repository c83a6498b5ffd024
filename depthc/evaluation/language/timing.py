"""Times reading a prompt and decoding from it, with the models taking turns step by step."""

from __future__ import annotations

import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from depthc.evaluation.language.likelihood import Ids
from depthc.progress import track
from depthc.runtime.generation import Decoding
from depthc.runtime.staged.costs import Costs
from depthc.runtime.timing import latency

# From a batch of prompts to something that takes one step of generation each time it is advanced.
Start = Callable[[Sequence[Ids]], Iterable[Any]]

_ENDED = object()


@dataclass(frozen=True)
class Seconds:
    """Each is shaped [rounds, batches]."""

    prefill: np.ndarray  # Up to the first new token.
    decode: np.ndarray  # For all of the others.


def time_generation(
    starts: Mapping[str, Start], batches: Sequence[Sequence[Ids]], rounds: int
) -> dict[str, Seconds]:
    """Every model must take the same number of steps."""
    _in_lockstep(starts, batches[0], steps=2)
    seconds = {name: np.empty((2, rounds, len(batches))) for name in starts}
    for call in track(range(rounds * len(batches)), "Timing generation"):
        lap, index = divmod(call, len(batches))
        for name, (prefill, *steps) in _in_lockstep(starts, batches[index], call).items():
            seconds[name][:, lap, index] = prefill, sum(steps)
    return {name: Seconds(*times) for name, times in seconds.items()}


def _in_lockstep(
    starts: Mapping[str, Start], prompts: Sequence[Ids], first: int = 0, steps: int = sys.maxsize
) -> dict[str, list[float]]:
    """Each step's seconds. The order rotates, so that no model always goes first."""
    running = deque((name, iter(start(prompts))) for name, start in starts.items())
    running.rotate(first)
    seconds: dict[str, list[float]] = {name: [] for name in starts}
    for _ in range(steps):
        for name, decoding in running:
            began = time.perf_counter()
            if next(decoding, _ENDED) is _ENDED:
                return seconds
            seconds[name].append(time.perf_counter() - began)
        running.rotate()
    return seconds


def decoding_costs(
    engines: Mapping[str, Any],
    batches: Sequence[Sequence[Ids]],
    start: Callable[[Any, Sequence[Ids]], Decoding],
    blocks: Mapping[str, float],
) -> Costs:
    """Of one step on a staged engine. `engines` and `blocks` are as for `latency`."""
    feeds = [{"prompts": batch} for batch in batches]
    found = latency(engines, feeds, 1, blocks, call=lambda e, f: start(e, f["prompts"]).finish())
    return Costs(**found["costs"])
