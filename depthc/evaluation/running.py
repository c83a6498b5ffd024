"""Runs rows through an engine, for their answers and the work that they take."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from depthc.evaluation.scoring.base import objects
from depthc.progress import track
from depthc.runtime.engine import Engine
from depthc.runtime.plan import Step, follow, follow_grid
from depthc.runtime.rows import Encoder, Row, flatten, in_row_order
from depthc.runtime.signature import ROUTE_OUTPUT
from depthc.runtime.tasks import Task

READINGS = "readings"


def run_rows(
    engine: Engine, encoder: Any, rows: Sequence[Row], description: str, task: Task | None = None
) -> dict[str, Any]:
    """Our own outputs, and the task's READINGS, for each part of each row.

    Without a task, the model's outputs stand in for the readings: those of one shape for all rows.
    """
    parts, signature = flatten(rows), encoder.signature
    batches, results = encoder.batches(parts), []
    for batch in track(batches, description):
        own = [parts[index] for index in batch]
        found = engine.run(encoder.feed(own))
        dropped = signature.outputs if task else signature.per_token_outputs
        kept = {name: array for name, array in found.items() if name not in dropped}
        if task is not None:
            outputs = (signature.of_row(found, place, row.length) for place, row in enumerate(own))
            kept[READINGS] = objects(map(task.read, outputs, own))
        if ROUTE_OUTPUT in kept and kept[ROUTE_OUTPUT].ndim == 3:
            padded = signature.padding is not None
            ends = (row.length if padded else None for row in own)
            kept[ROUTE_OUTPUT] = objects(
                r[:end] for r, end in zip(kept[ROUTE_OUTPUT], ends, strict=True)
            )
        results.append(kept)
    joined = {name: in_row_order(batches, [r[name] for r in results]) for name in results[0]}
    return joined | ({READINGS: list(joined[READINGS])} if task else {})


def work_done(
    plan: Sequence[Step], outputs: Mapping[str, np.ndarray], rows: Sequence[Row]
) -> tuple[list[list[int]], np.ndarray]:
    """Each part's path and its FLOPs, as if it had run alone."""
    lengths, route = np.array([row.length for row in flatten(rows)]), outputs.get(ROUTE_OUTPUT)
    if route is None or route.dtype != object:
        paths, flops = follow(plan, route, lengths, lengths)
        return paths, np.array(flops)
    alone = [follow_grid(plan, r[None], np.ones((1, len(r)), bool), len(r)) for r in route]
    return [paths[0] for paths, *_ in alone], np.array([flops[0] for _, flops, _ in alone])


def in_arrival_order(encoder: Encoder, rows: Sequence[Row], size: int) -> list[Any]:
    """Where rows may not be padded, each waits for others of its shape."""
    by_shape: dict[Any, list[Row]] = {}
    for row in flatten(rows):
        by_shape.setdefault(encoder.shape(row), []).append(row)
    return [
        encoder.feed(own[n : n + size])
        for own in by_shape.values()
        for n in range(0, len(own), size)
    ]


def sample_rows[T](rows: Sequence[T], count: int, batch_size: int = 1) -> list[T]:
    """About `count` rows in whole batches, in order. A draw, as files are often sorted."""
    count = min(len(rows), max(count, batch_size))
    count -= count % batch_size if count > batch_size else 0
    chosen = np.sort(np.random.default_rng(0).choice(len(rows), count, replace=False))
    return [rows[index] for index in chosen.tolist()]


def mean_blocks(paths: Sequence[Sequence[int]]) -> float:
    return sum(map(len, paths)) / len(paths)
