"""Skip gates for a frozen model, kept only where they add to what the exits already save.

Each of the least influential blocks is tried in turn. The rows that reach it run without it, and
a gate learns which of them gain more in work than they lose in changed answers.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from depthc.backends.target import Target
from depthc.evaluation.running import work_done
from depthc.fitting.influence import least_influential_first
from depthc.fitting.observe import Observations
from depthc.fitting.regression import fit_ridge
from depthc.fitting.subject import Subject
from depthc.passes.pipeline import apply_policy
from depthc.policies.gates import ConstantGate, PooledLinear, pool
from depthc.policies.policy import Policy
from depthc.policies.rules import Skip

_REFUSALS_TO_STOP = 2
_LEAST_REACH = 0.25  # A block that fewer rows reach has too little to give.
_LEAST_ROWS = 50


@dataclass(frozen=True)
class SkipSet:
    rules: list[Skip]
    runs: np.ndarray  # [blocks, rows]: whether the block's gate, if it has one, lets the row in.
    risk: float  # The share of answers that the skips change.


@dataclass(frozen=True)
class _Run:
    changed: np.ndarray
    flops: np.ndarray
    paths: list[list[int]]


@dataclass(frozen=True)
class SkipSearch:
    subject: Subject
    observed: Observations
    exits: Policy  # At the thresholds that are expected to be chosen.
    price: float  # Of a changed answer, in dense runs of an average row.

    def run(self) -> SkipSet:
        everyone = np.arange(len(self.observed.rows))
        dense_flops = work_done(self.subject.dense_plan, {}, self.observed.rows)[1].mean()
        start = current = self._try([], everyone)
        skips: list[Skip] = []
        refusals = 0
        order = least_influential_first(self.subject, self.observed.rows)
        for block in (block for block in order if block < self._block_count - 1):
            reaching = np.flatnonzero([block in path for path in current.paths])
            if len(reaching) < max(_LEAST_REACH * len(everyone), _LEAST_ROWS):
                continue
            without = self._try([*skips, Skip(block, ConstantGate(-1))], reaching)
            saved = (current.flops[reaching] - without.flops) / dense_flops
            harm = without.changed.astype(float) - current.changed[reaching]
            if (gate := self._fit_gate(block, reaching, saved - self.price * harm)) is not None:
                skips.append(Skip(block, gate))
                current, refusals = self._try(skips, everyone), 0
            elif (refusals := refusals + 1) == _REFUSALS_TO_STOP:
                break
        # Half a row more than was seen, so that skips never count as free of risk.
        risk = ((current.changed & ~start.changed).sum() + 0.5) / len(everyone)
        return SkipSet(skips, self._runs(skips), risk)

    @property
    def _block_count(self) -> int:
        return self.subject.block_count

    def _fit_gate(self, block: int, rows: np.ndarray, benefit: np.ndarray) -> nn.Module | None:
        """A gate that runs the block where skipping is expected to lose, if that clearly pays."""
        features = self.observed.apply(pool, block)[rows]
        ridge = fit_ridge(features, torch.tensor(-benefit, dtype=torch.float32))
        skipped = ridge.held_out.numpy() <= 0
        gain = benefit * skipped - (
            0 if skipped.all() else self.subject.gate_cost / self._block_count
        )
        if gain.mean() <= 2 * gain.std() / np.sqrt(len(gain)):
            return None
        if skipped.all():
            return ConstantGate(-1)
        gate = PooledLinear(features.shape[1] // 2)
        gate.linear.load_state_dict({"weight": ridge.weight[None], "bias": ridge.bias[None]})
        return gate

    @torch.no_grad()
    def _runs(self, skips: list[Skip]) -> np.ndarray:
        runs = np.ones((self._block_count, len(self.observed.rows)), bool)
        for skip in skips:
            (block,) = skip.blocks
            if isinstance(skip.gate, PooledLinear):
                runs[block] = skip.gate.linear(self.observed.apply(pool, block))[:, 0] > 0
            else:
                runs[block] = False
        return runs

    def _try(self, skips: list[Skip], chosen: np.ndarray) -> _Run:
        rows = [self.observed.rows[index] for index in chosen]
        program = apply_policy(self.subject.captured, Policy(*skips, *self.exits.rules))
        outputs = self.subject.interpret(program, rows, "Trying skips")
        paths, flops = work_done(Target().plan(program), outputs, rows)
        task = self.subject.task
        answers = task.decide(outputs[self.subject.output])
        original = task.decide(self.observed.logits[chosen].numpy())
        return _Run(self.subject.scoring.changed(original, answers), flops, paths)
