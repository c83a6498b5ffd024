"""Measures a compiled model beside the dense one: work, time, memory and quality."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from depthc.errors import ArtifactError
from depthc.evaluation.data import Example
from depthc.evaluation.encoding import encode_examples
from depthc.evaluation.memory import peak_memory
from depthc.evaluation.promise import Promise, Reference
from depthc.evaluation.report import environment
from depthc.evaluation.running import (
    READINGS,
    in_arrival_order,
    mean_blocks,
    run_rows,
    sample_rows,
    work_done,
)
from depthc.evaluation.scoring import scoring_of, truth_of
from depthc.progress import track
from depthc.runtime.model import CompiledModel
from depthc.runtime.rows import Row, flatten
from depthc.runtime.timing import latency


@dataclass(frozen=True)
class Load:
    """How to time. Quality and FLOPs always use every row."""

    batch_sizes: Sequence[int] = (1, 32)
    timed_rows: int = 256
    rounds: int = 3
    threads: int | None = None
    engine: str | None = None


class Bench:
    """Made before the baseline is built, so that bad data is refused at once."""

    def __init__(self, fast: CompiledModel, examples: Sequence[Example], load: Load) -> None:
        self.fast = fast
        self.load = load
        self.task = fast.task.suited(examples[0].input) if fast.manifest.task else None
        self.rows = encode_examples(self.task or fast.task, fast.encoder, examples)
        self.truth = truth_of(self.task, examples) if self.task else None

    def against(self, dense: CompiledModel, original: CompiledModel) -> dict[str, Any]:
        """`dense` is the model to beat. `original` gives the answers to agree with."""
        _check_comparable(self.fast, dense)
        models = {"compiled": self.fast, "dense": dense}
        outputs = {name: self._run(model, name) for name, model in models.items()}
        expected = outputs["dense"] if original is dense else self._run(original, "original")
        work = {name: self._work(model, outputs[name]) for name, model in models.items()}
        return {
            "rows": len(self.rows),
            "truncated": sum(row.truncated for row in self.rows),
            "precision": {name: model.manifest.precision for name, model in models.items()},
            "work": work,
            "ideal_speedup": work["dense"]["mean_flops"] / work["compiled"]["mean_flops"],
            **self._quality(outputs, expected),
            "latency": [self._latency(models, work, size) for size in self.load.batch_sizes],
            "peak_memory_bytes": {name: self._memory(model) for name, model in models.items()},
            "environment": environment(self.load.threads, self.fast.engine),
        }

    def _run(self, model: CompiledModel, name: str) -> dict[str, Any]:
        return run_rows(
            model.engine, self.fast.encoder, self.rows, f"Running the {name} model", self.task
        )

    def _work(self, model: CompiledModel, outputs: dict[str, Any]) -> dict[str, float]:
        paths, flops = work_done(model.manifest.plan, outputs, self.rows)
        return {"mean_blocks": mean_blocks(paths), "mean_flops": float(flops.mean())}

    def _quality(
        self, outputs: dict[str, dict[str, Any]], expected: dict[str, Any]
    ) -> dict[str, Any]:
        if self.task is None:
            return {"quality": None, "promise": None}
        decide = functools.partial(scoring_of(self.task).answers, self.rows)
        budget = self.fast.report.get("budget")
        promise = Promise(**budget["promise"]) if budget else None
        metric = promise.metric if promise else None
        reference = Reference(self.task, decide(expected[READINGS]), self.truth, metric)
        answers = {name: decide(found[READINGS]) for name, found in outputs.items()}
        checked = None
        if promise is not None:
            verdict = promise.verdict(reference, answers["compiled"])
            checked = {"statement": str(promise), "verdict": verdict}
        quality = {
            name: reference.measure(found) | reference.intervals(found)
            for name, found in answers.items()
        }
        return {"quality": quality, "promise": checked}

    def _latency(
        self, models: dict[str, CompiledModel], work: dict[str, Any], batch_size: int
    ) -> dict[str, Any]:
        feeds = in_arrival_order(self.fast.encoder, self._timed_rows(batch_size), batch_size)
        engines = {name: model.engine for name, model in models.items()}
        blocks = {name: own["mean_blocks"] for name, own in work.items()}
        progress = functools.partial(track, description=f"Timing batches of {batch_size}")
        return latency(engines, feeds, self.load.rounds, blocks, progress)

    def _memory(self, model: CompiledModel) -> int:
        size = max(self.load.batch_sizes)
        feeds = in_arrival_order(self.fast.encoder, self._timed_rows(size), size)
        feed = max(feeds, key=lambda own: sum(array.size for array in own.values()))
        return peak_memory(model.folder, feed, self.load.threads, self.load.engine)

    def _timed_rows(self, batch_size: int) -> list[Row]:
        return sample_rows(flatten(self.rows), self.load.timed_rows, batch_size)


def _check_comparable(fast: CompiledModel, dense: CompiledModel) -> None:
    def interface(model: CompiledModel) -> tuple[list[str], list[str], int]:
        signature = model.manifest.signature
        inputs = sorted(spec.name for spec in signature.inputs)
        return inputs, signature.outputs, len(getattr(model.task, "labels", ()))

    if interface(fast) != interface(dense):
        raise ArtifactError(
            f"The baseline's inputs, outputs and class count are {interface(dense)}, and the "
            f"artifact's are {interface(fast)}. Give a baseline of the same model."
        )
