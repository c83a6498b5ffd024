"""Times reading a prompt and decoding from it, with the models taking turns."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from depthc.evaluation.language.likelihood import Ids
from depthc.progress import track

# From a batch of prompts to something that takes one step of generation each time it is advanced.
Start = Callable[[Sequence[Ids]], Iterable[Any]]


@dataclass(frozen=True)
class Seconds:
    """Each is shaped [rounds, batches]."""

    prefill: np.ndarray  # Up to the first new token.
    decode: np.ndarray  # For all of the others.


def time_generation(
    starts: Mapping[str, Start], batches: Sequence[Sequence[Ids]], rounds: int
) -> dict[str, Seconds]:
    names = list(starts)
    for start in starts.values():
        _time_once(start, batches[0])
    seconds = {name: np.empty((2, rounds, len(batches))) for name in names}
    for call in track(range(rounds * len(batches)), "Timing generation"):
        lap, index = divmod(call, len(batches))
        first = call % len(names)  # Rotates, so that no model always goes first.
        for name in names[first:] + names[:first]:
            seconds[name][:, lap, index] = _time_once(starts[name], batches[index])
    return {name: Seconds(*times) for name, times in seconds.items()}


def _time_once(start: Start, prompts: Sequence[Ids]) -> tuple[float, float]:
    began = time.perf_counter()
    ends = [time.perf_counter() for _ in start(prompts)]
    return ends[0] - began, ends[-1] - ends[0]
