"""Finds what any point of a curve would answer on some rows, with one run for each family."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from depthc.backends.target import Target
from depthc.evaluation.running import run_rows, work_done
from depthc.fitting.subject import Subject
from depthc.fitting.thresholds import exit_taken
from depthc.passes.pipeline import apply_policy, run_passes
from depthc.passes.watch_exits import WatchExits
from depthc.policies.curve import Family, Point
from depthc.policies.policy import Policy
from depthc.runtime.signature import WATCH_OUTPUT
from depthc.runtime.text import Tokens


@dataclass(frozen=True)
class Watched:
    """By the exit taken; the last entry of `logits` and `blocks` is for the model's own head."""

    logits: np.ndarray  # [exits + 1, rows, outputs]
    blocks: np.ndarray  # [exits + 1, rows]: how many have run.
    margins: np.ndarray  # [exits, rows]


class Probe:
    def __init__(self, subject: Subject, target: Target, rows: Sequence[Tokens]) -> None:
        self.subject = subject
        # A stage cannot watch its exits. The real build is tested afterwards.
        self.target = (
            Target(precision=target.precision.replace("16", "32")) if target.is_staged else target
        )
        self.rows = rows
        self._watched: dict[Family, Watched] = {}

    @cached_property
    def original(self) -> np.ndarray:
        """The logits of the model as the user gave it."""
        plain = [watched for family, watched in self._watched.items() if not family.fixed]
        if plain and self.target.precision == "fp32":
            return plain[0].logits[-1]
        return self.subject.original_logits(self.rows)

    def logits(self, point: Point) -> np.ndarray:
        return self.watch(point.family).logits[self._taken(point)]

    def mean_blocks(self, point: Point) -> float:
        return float(self.watch(point.family).blocks[self._taken(point)].mean())

    @torch.no_grad()
    def watch(self, family: Family) -> Watched:
        if family not in self._watched:
            outputs, paths = self._run(Policy(*family.fixed, *family.exits))
            early = [outputs[WATCH_OUTPUT.format(index)] for index in range(len(family.exits))]
            margins = [
                rule.gate(*map(torch.from_numpy, early[index::-1][: rule.history + 1])).numpy()
                for index, rule in enumerate(family.exits)
            ]
            ends = [rule.after for rule in family.exits] + [self.subject.block_count]
            self._watched[family] = Watched(
                np.stack([*early, outputs[self.subject.output]]),
                np.array([[sum(block <= end for block in path) for path in paths] for end in ends]),
                np.reshape(margins, (-1, len(self.rows))),
            )
        return self._watched[family]

    def _taken(self, point: Point) -> tuple[np.ndarray, np.ndarray]:
        margins = self.watch(point.family).margins
        return exit_taken(margins, np.array(point.thresholds)), np.arange(len(self.rows))

    def _run(self, policy: Policy) -> tuple[dict[str, np.ndarray], list[list[int]]]:
        program = run_passes(apply_policy(self.subject.captured, policy), [WatchExits()])
        description = "Trying every exit"
        # In fp32 the interpreter is the artifact, up to rounding. int8 needs the real kernels.
        if self.target.precision == "fp32":
            outputs = self.subject.interpret(program, self.rows, description)
        else:
            engine = self.target.build(program).engine
            outputs = run_rows(engine, self.subject.encoder, self.rows, description)
        return outputs, work_done(self.target.plan(program), outputs, self.rows)[0]
