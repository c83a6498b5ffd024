"""Runs tokenized rows through an engine, for their answers or for the time that they take."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from depthc.progress import track
from depthc.runtime.engine import Engine
from depthc.runtime.plan import Step, follow
from depthc.runtime.signature import ROUTE_OUTPUT
from depthc.runtime.text import TextEncoder, Tokens, in_row_order
from depthc.runtime.timer import time_in_turn

T = TypeVar("T")


def run_rows(
    engine: Engine, encoder: TextEncoder, rows: Sequence[Tokens], description: str
) -> dict[str, np.ndarray]:
    """The outputs that have one shape for every row, in the rows' order."""
    batches = encoder.batches(rows)
    results = []
    for batch in track(batches, description):
        outputs = engine.run(encoder.feed([rows[index] for index in batch]))
        results.append(
            {k: v for k, v in outputs.items() if k not in encoder.signature.per_token_outputs}
        )
    return {name: in_row_order(batches, [r[name] for r in results]) for name in results[0]}


def work_done(
    plan: Sequence[Step], outputs: Mapping[str, np.ndarray], rows: Sequence[Tokens]
) -> tuple[list[list[int]], np.ndarray]:
    """Each row's path and its FLOPs, as if it had run alone."""
    lengths = np.array([len(row.ids) for row in rows])
    paths, flops = follow(plan, outputs.get(ROUTE_OUTPUT), lengths, lengths)
    return paths, np.array(flops)


def in_arrival_order(encoder: TextEncoder, rows: Sequence[Tokens], size: int) -> list[Any]:
    return [encoder.feed(rows[start : start + size]) for start in range(0, len(rows), size)]


def time_rows(
    engines: Mapping[str, Engine],
    encoder: TextEncoder,
    rows: Sequence[Tokens],
    batch_size: int,
    rounds: int,
) -> dict[str, np.ndarray]:
    """Seconds for each batch, [rounds, batches], with the rows batched in arrival order."""
    feeds = in_arrival_order(encoder, rows, batch_size)
    runners = {name: engine.run for name, engine in engines.items()}
    return time_in_turn(
        runners, feeds, rounds, lambda calls: track(calls, f"Timing batches of {batch_size}")
    )


def sample_rows(rows: Sequence[T], count: int, batch_size: int = 1) -> list[T]:
    """About `count` rows in whole batches, in order. A draw, as files are often sorted."""
    count = min(len(rows), max(count, batch_size))
    count -= count % batch_size if count > batch_size else 0
    chosen = np.sort(np.random.default_rng(0).choice(len(rows), count, replace=False))
    return [rows[index] for index in chosen]


def mean_blocks(paths: Sequence[Sequence[int]]) -> float:
    return sum(map(len, paths)) / len(paths)
