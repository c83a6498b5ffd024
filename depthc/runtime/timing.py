"""A model's latency beside the dense one's, as `bench` and a bundle both report it."""

from __future__ import annotations

import functools
from dataclasses import asdict
from typing import Any, Callable, Collection, Iterable, Mapping, Sequence

from depthc.runtime.engine import Engine
from depthc.runtime.staged.costs import Costs
from depthc.runtime.staged.dispatcher import Dispatcher
from depthc.runtime.timer import latency_summary, speedup, time_in_turn


def latency(
    engines: Mapping[str, Engine],
    feeds: Sequence[Mapping[str, Any]],
    rounds: int,
    blocks: Mapping[str, float],
    track: Callable[[Collection[int]], Iterable[int]] = iter,
    call: Callable[[Engine, Any], object] = lambda engine, feed: engine.run(feed),
) -> dict[str, Any]:
    """The engines are "compiled" and perhaps "dense". `blocks` has what a row runs in each."""
    sizes, compiled = [len(next(iter(feed.values()))) for feed in feeds], engines["compiled"]
    engines = dict(engines)
    if isinstance(compiled, Dispatcher):
        compiled = engines["compiled"] = compiled.lowered("staged")  # It counts from zero.
        if max(sizes) == 1 and compiled.schedule.single is not None:
            engines["single"] = compiled.lowered("single")
    runners = {name: functools.partial(call, engine) for name, engine in engines.items()}
    if isinstance(compiled, Dispatcher) and compiled.stages.rounds_sizes:
        time_in_turn(runners, feeds, 1)  # So that every shape has its graph.
    seconds = time_in_turn(runners, feeds, rounds, track)
    found: dict[str, Any] = {"batch_size": max(sizes), "rows": sum(sizes), "rounds": rounds}
    found.update((name, latency_summary(times, sum(sizes))) for name, times in seconds.items())
    if "dense" in seconds:
        found["speedup"] = speedup(seconds["dense"], seconds["compiled"])
    if isinstance(compiled, Dispatcher):
        before = compiled.calls
        runners["compiled"](feeds[0])
        steps = compiled.calls - before  # To generate takes several.
        means = {name: float(times.mean()) / steps for name, times in seconds.items()}
        dense = means["dense"] / blocks["dense"] if "dense" in means else None
        decisions = compiled.round_trips / compiled.calls
        found["costs"] = asdict(
            Costs.of(compiled, means["compiled"], blocks["compiled"], decisions, dense)
        )
    return found
