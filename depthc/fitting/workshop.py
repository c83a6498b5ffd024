"""Builds a subject's policies for a target, and times them beside the dense model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from depthc.backends.onnx.lower import packs
from depthc.backends.target import Build, Target
from depthc.evaluation.running import in_arrival_order, sample_rows
from depthc.fitting.outcome import build_policy
from depthc.fitting.subject import Subject, step_flops
from depthc.policies.policy import Policy
from depthc.runtime.rows import Row, flatten
from depthc.runtime.timing import latency

_TIMED_FLOPS, _TIMED_ROWS, _TIMED_BATCHES = 1.5e12, (4, 64), 2  # In one dense round.
_ROUNDS = 2
_USUAL_SIZES, _MOST_BATCH_FLOPS = (8, 32), 3e11


@dataclass(frozen=True)
class Workshop:
    subject: Subject
    target: Target

    @property
    def has_clock(self) -> bool:
        """Whether times here say anything of the target's."""
        return self.target.has_its_gpu or not self.target.is_staged

    @cached_property
    def dense(self) -> Build:
        return build_policy(self.subject, Policy(), self.target)

    def build(self, policy: Policy) -> Build:
        return build_policy(self.subject, policy, self.target) if policy.rules else self.dense

    def feeds(self, rows: Sequence[Row], size: int) -> list[Any]:
        rows = flatten(rows)
        count = np.clip(
            _TIMED_FLOPS / step_flops(self.subject.dense_plan, rows).sum(), *_TIMED_ROWS
        )
        rows = sample_rows(rows, max(int(count), _TIMED_BATCHES * size), size)
        return in_arrival_order(self.subject.encoder, rows, size)

    def latency(
        self, build: Build, rows: Sequence[Row], size: int, others: Any = ()
    ) -> dict[str, Any]:
        engines = {"compiled": build.engine, "dense": self.dense.engine, **dict(others)}
        blocks = dict.fromkeys(engines, self.subject.block_count)
        return latency(engines, self.feeds(rows, size), _ROUNDS, blocks)

    def loads(self, build: Build, rows: Sequence[Row], wanted: int) -> list[dict[str, Any]]:
        """Latency at each usual batch size that is quick to time, with what explains the gain."""
        flops = step_flops(self.subject.dense_plan, flatten(rows)).sum()
        sizes = {
            wanted,
            1,
            *(n for n in _USUAL_SIZES if n * flops <= _MOST_BATCH_FLOPS and n <= len(rows)),
        }
        return [self.latency(build, rows, size, self._without_gains) for size in sorted(sizes)]

    @cached_property
    def _without_gains(self) -> dict[str, Any]:
        """The dense model with its padding computed, and in fp32."""
        engines: dict[str, Any] = {}
        if self.target.name == "onnxruntime" and packs(self.dense.program):
            engines["padded"] = _ComputingPadding(self.dense)
        if self.target.precision != "fp32":
            engines["fp32"] = replace(
                self, target=replace(self.target, precision="fp32")
            ).dense.engine
        return engines

    def gain(self, build: Build, rows: Sequence[Row], size: int) -> float:
        return self.latency(build, rows, size)["speedup"]["median"]


@dataclass(frozen=True)
class _ComputingPadding:
    """Calls all padding real, which takes the time of a graph that cannot leave it out."""

    build: Build

    def run(self, feed: Any) -> Any:
        padding: Any = self.build.program.signature.padding
        return self.build.engine.run(
            {**feed, padding.input: np.full_like(feed[padding.input], 1 - padding.value)}
        )
