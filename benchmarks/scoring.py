"""A labelled file, on which any engine can be scored and timed."""

from __future__ import annotations

import math
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import depthc
from depthc.evaluation.data import read_examples
from depthc.evaluation.running import (
    in_arrival_order,
    mean_blocks,
    run_rows,
    sample_rows,
    work_done,
)
from depthc.evaluation.scoring import scoring_of, truth_of
from depthc.progress import track
from depthc.runtime.engine import Engine
from depthc.runtime.rows import Encoder, Row
from depthc.runtime.timer import time_in_turn


class TestSet:
    def __init__(self, file: Path, like: depthc.CompiledModel, tokens: float = math.inf) -> None:
        """Takes a random draw of the rows, up to that many tokens."""
        examples = read_examples(file)
        random.Random(0).shuffle(examples)  # A file sorted by label is not how requests arrive.
        self.encoder, self.task = like.encoder, like.task
        rows = self.encoder.encode([example.input for example in examples])
        self.rows = rows[: int((np.cumsum([len(row.ids) for row in rows]) <= tokens).sum())]
        self.truth = truth_of(self.task, examples[: len(self.rows)])

    def score(self, model: Any) -> dict[str, float]:
        """The task's metrics in points. For one of our artifacts, also the work that it did."""
        outputs = run_rows(getattr(model, "engine", model), self.encoder, self.rows, "Scoring")
        answers = self.task.decide(outputs["logits"])
        metrics = scoring_of(self.task).metrics
        found = {name: 100 * metric(answers, self.truth) for name, metric in metrics.items()}
        found["rows"] = len(self.rows)
        if isinstance(model, depthc.CompiledModel):
            paths, flops = work_done(model.manifest.plan, outputs, self.rows)
            found |= {"blocks": mean_blocks(paths), "MFLOPs": float(flops.mean()) / 1e6}
        return found

    def milliseconds(
        self, engines: Mapping[str, Engine], batch_size: int, count: int
    ) -> dict[str, float]:
        """The mean for a call. The engines alternate call by call, on rows in arrival order.

        A first pass is not counted, because OpenVINO prepares kernels for each new shape.
        """
        rows = sample_rows(self.rows, count, batch_size)
        seconds = time_rows(engines, self.encoder, rows, batch_size, rounds=2)
        return {name: 1e3 * float(np.mean(times[1])) for name, times in seconds.items()}


def test_file(data: Path) -> Path:
    """Most GLUE tasks have no labelled test split."""
    return data / "test.jsonl" if (data / "test.jsonl").exists() else data / "validation.jsonl"


def time_rows(
    engines: Mapping[str, Engine],
    encoder: Encoder,
    rows: Sequence[Row],
    batch_size: int,
    rounds: int,
) -> dict[str, np.ndarray]:
    """Seconds for each batch, [rounds, batches], with the rows batched in arrival order."""
    feeds = in_arrival_order(encoder, rows, batch_size)
    runners = {name: engine.run for name, engine in engines.items()}
    return time_in_turn(
        runners, feeds, rounds, lambda calls: track(calls, f"Timing batches of {batch_size}")
    )
