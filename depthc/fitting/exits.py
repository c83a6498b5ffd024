"""Teaches a head to give the original's answer from the stored stream of one block."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from depthc.fitting.calibration import rarity
from depthc.fitting.observe import Observations
from depthc.fitting.products import fitting_device
from depthc.policies.heads import LearningHead
from depthc.progress import track
from depthc.runtime.tasks import Regressor
from depthc.runtime.tasks.rows import RowTask
from depthc.training.objective import Objective

_EPOCHS = 3
_LEAST_STEPS = 300
_LEARNING_RATE = 2.5e-3
_WEIGHT_DECAY = 0.1
_SCALING_BATCHES = 32


@dataclass(frozen=True)
class HeadFitter:
    """A depth is the number of blocks that run before a head."""

    task: RowTask
    training: Observations
    pairs: bool

    def fit(self, depths: Sequence[int]) -> list[LearningHead]:
        heads = []
        for depth in track(depths, "Fitting exits"):
            with _seeded(depth), torch.enable_grad():
                heads.append(self._train(self._new(depth), depth).cpu())
        return heads

    def untrained(self, depth: int, inner: int) -> LearningHead:
        with _seeded(depth):
            return self._new(depth, inner)

    def _new(self, depth: int, inner: int = 64) -> LearningHead:
        batches, logits = self.training.batches, self.training.logits
        every = math.ceil(len(batches) / _SCALING_BATCHES)
        sample = (batch.entering(depth) for batch in batches[::every])
        tokens = torch.cat([hidden[mask] for hidden, mask in sample])
        classes = logits.shape[1]
        inner = max(inner, 64 if classes <= 32 else 128)
        head = LearningHead(tokens.shape[1], classes, inner, matching=self.pairs)
        scale = float(Objective(self.task).centred(logits).std().clamp(min=1e-3))
        head.standardise(tokens, scale, float(logits.mean()) * isinstance(self.task, Regressor))
        return head

    def _train(self, head: LearningHead, depth: int) -> LearningHead:
        batches, device = self.training.batches, fitting_device()
        objective = Objective(self.task)
        steps = max(_EPOCHS * len(batches), _LEAST_STEPS)
        weights = head.to(device).parameters()
        optimizer = torch.optim.AdamW(weights, weight_decay=_WEIGHT_DECAY, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, _LEARNING_RATE, steps, pct_start=0.1, cycle_momentum=False
        )
        weigh = rarity(self.task, self.training.logits)
        epochs = (torch.randperm(len(batches)).tolist() for _ in itertools.count())
        for index in itertools.islice(itertools.chain.from_iterable(epochs), steps):
            found, wanted = head(*batches[index].entering(depth)), batches[index].logits
            # The logits' values say far more about a row than the answer alone does.
            loss = ((found - objective.centred(wanted).to(device)) / head.scale).square().mean(1)
            if not isinstance(self.task, Regressor):
                targets = objective.targets(wanted.to(device))
                loss = loss + objective.loss(found, targets) / head.scale
            optimizer.zero_grad()
            (loss * weigh(wanted).sqrt().to(device)).mean().backward()
            optimizer.step()
            schedule.step()
        return head


@contextlib.contextmanager
def _seeded(depth: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(depth - 1)
        yield
