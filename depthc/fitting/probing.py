"""Finds what any candidate would answer on the holdout, with one run for each family."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from depthc.backends.target import Target
from depthc.backends.torch import TorchEngine
from depthc.compiler.program import Program
from depthc.evaluation.running import run_rows
from depthc.fitting.observe import on_fitting_device
from depthc.fitting.selection import Candidate, Family
from depthc.fitting.thresholds import exit_taken
from depthc.passes.pipeline import apply_policy, run_passes
from depthc.passes.watch_exits import WatchExits
from depthc.policies.policy import Policy
from depthc.runtime.signature import WATCH_OUTPUT
from depthc.runtime.text import TextEncoder, Tokens


@dataclass(frozen=True)
class _Watched:
    logits: np.ndarray  # [exits + 1, rows, classes]; the last are the model's own head's.
    margins: np.ndarray  # [exits, rows]


def interpret(
    program: Program, encoder: TextEncoder, rows: Sequence[Tokens], description: str
) -> dict[str, np.ndarray]:
    with on_fitting_device(program):
        return run_rows(TorchEngine(program), encoder, rows, description)


class Probe:
    def __init__(
        self,
        captured: Program,
        exits_only: Family,
        target: Target,
        encoder: TextEncoder,
        rows: Sequence[Tokens],
    ) -> None:
        self.captured = captured
        self.exits_only = exits_only
        self.target = target
        self.encoder = encoder
        self.rows = rows
        self._watched: dict[Family, _Watched] = {}

    @cached_property
    def original(self) -> np.ndarray:
        """The logits of the model as the user gave it."""
        if self.target.precision == "fp32":
            return self._watch(self.exits_only).logits[-1]
        dense = apply_policy(self.captured, Policy())
        return interpret(dense, self.encoder, self.rows, "Running the original")[self._output]

    def logits(self, candidate: Candidate) -> np.ndarray:
        watched = self._watch(candidate.family)
        taken = exit_taken(watched.margins, candidate.point.thresholds)
        return watched.logits[taken, np.arange(len(self.rows))]

    @property
    def _output(self) -> str:
        return self.captured.signature.outputs[0]

    @torch.no_grad()
    def _watch(self, family: Family) -> _Watched:
        if family not in self._watched:
            outputs = self._run(Policy(*family.skips, *family.exits))
            early = [outputs[WATCH_OUTPUT.format(index)] for index in range(len(family.exits))]
            pairs = zip(family.exits, early, strict=True)
            margins = [rule.gate(torch.from_numpy(logits)).numpy() for rule, logits in pairs]
            self._watched[family] = _Watched(
                np.stack([*early, outputs[self._output]]), np.reshape(margins, (-1, len(self.rows)))
            )
        return self._watched[family]

    def _run(self, policy: Policy) -> dict[str, np.ndarray]:
        program = run_passes(apply_policy(self.captured, policy), [WatchExits()])
        description = "Testing on the holdout"
        # In fp32 the interpreter is the artifact, up to rounding. int8 needs the real kernels.
        if self.target.precision == "fp32":
            return interpret(program, self.encoder, self.rows, description)
        return run_rows(self.target.build(program).engine, self.encoder, self.rows, description)
