"""What a block and a decision cost on a device. A gate is worth keeping only if it saves more."""

from __future__ import annotations

import json
import os
import timeit
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from depthc.errors import DataError, summary_of
from depthc.runtime.staged.dispatcher import Dispatcher
from depthc.runtime.staged.schedule import ROWS, SCORES

_PROBES = 200


@dataclass(frozen=True)
class Costs:
    """For one call at some batch size."""

    block_ms: float
    decision_ms: float
    engine: str

    @classmethod
    def of(
        cls,
        engine: Dispatcher,
        seconds: float,
        blocks: float,
        decisions: float,
        dense_block_seconds: float | None = None,
    ) -> Costs:
        """From a mean call. Beside a dense model, what its blocks do not explain is decisions."""
        decision = round_trip_seconds(engine)
        block = dense_block_seconds or max(seconds - decisions * decision, seconds / 2) / max(
            blocks, 1
        )
        if dense_block_seconds and decisions:
            decision = max(decision, (seconds - blocks * block) / decisions)
        return cls(1e3 * block, 1e3 * decision, engine.stages.name)

    @classmethod
    def read(cls, path: str | os.PathLike[str], batch_size: int) -> Costs:
        """From a benchmark's JSON, at the nearest batch size."""
        try:
            timings = json.loads(Path(path).read_bytes())["latency"]
            costs = cls(**min(timings, key=lambda t: abs(t["batch_size"] - batch_size))["costs"])
            if not (0 < costs.block_ms < np.inf and 0 <= costs.decision_ms < np.inf):
                raise ValueError("a time is not positive")
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DataError(
                f"{path} holds no costs ({summary_of(error)}). Expected the JSON from a bundle, or "
                "from depthc bench --json on an artifact for a GPU."
            ) from error
        return costs

    @property
    def decision_in_blocks(self) -> float:
        return self.decision_ms / self.block_ms


def round_trip_seconds(engine: Dispatcher) -> float:
    """To send rows, start a stage that does next to nothing, and wait for its scores."""
    stages, probe, rows = engine.stages, engine.schedule.probe, {ROWS: np.zeros(1, np.int32)}
    stages.prepare([probe])
    times = timeit.repeat(
        lambda: stages.fetch(stages.run(probe, rows)[SCORES]), repeat=_PROBES, number=1
    )
    return float(np.median(times))
