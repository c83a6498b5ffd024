"""Teaches a head to give the original's answer from the stored stream of one block."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from depthc.evaluation.tasks import Regressor, Task
from depthc.fitting.calibration import rarity
from depthc.fitting.observe import Observations, fitting_device
from depthc.policies.heads import TokenHead
from depthc.progress import track
from depthc.training.objective import Objective

_EPOCHS = 3
_LEAST_STEPS = 300
_LEARNING_RATE = 2.5e-3
_WEIGHT_DECAY = 0.1
_SCALING_BATCHES = 32


@dataclass(frozen=True)
class HeadFitter:
    task: Task
    training: Observations

    def fit(self, depths: Sequence[int]) -> list[TokenHead]:
        """One head for each depth, which is a number of blocks run."""
        heads = []
        for depth in track(depths, "Fitting exits"):
            with torch.random.fork_rng(devices=[]), torch.enable_grad():
                torch.default_generator.manual_seed(depth - 1)
                heads.append(self._train(depth).eval())
        return heads

    def _train(self, depth: int) -> TokenHead:
        """Inputs and targets are standardised in training, and that is folded into the weights."""
        batches, device = self.training.batches, fitting_device()
        objective = Objective(self.task)
        centre, spread = self._token_statistics(depth)
        scale = float(objective.centred(self.training.logits).std().clamp(min=1e-3))
        is_classifier = not isinstance(self.task, Regressor)
        shift = 0.0 if is_classifier else float(self.training.logits.mean())
        classes = self.training.logits.shape[1]
        head = TokenHead(len(centre), classes, inner=64 if classes <= 32 else 128).to(device)
        steps = max(_EPOCHS * len(batches), _LEAST_STEPS)
        optimizer = torch.optim.AdamW(head.parameters(), weight_decay=_WEIGHT_DECAY, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, _LEARNING_RATE, steps, pct_start=0.1, cycle_momentum=False
        )
        weigh = rarity(self.task, self.training.logits)
        epochs = (torch.randperm(len(batches)).tolist() for _ in itertools.count())
        for index in itertools.islice(itertools.chain.from_iterable(epochs), steps):
            hidden, mask = batches[index].entering(depth)
            found, wanted = head(hidden.sub_(centre).div_(spread), mask), batches[index].logits
            # The logits' values say far more about a row than the answer alone does.
            loss = (found - (objective.centred(wanted) - shift).to(device) / scale).square().mean(1)
            if is_classifier:
                targets = objective.targets(wanted.to(device))
                loss = loss + objective.loss(found * scale, targets) / scale
            optimizer.zero_grad()
            (loss * weigh(wanted).sqrt().to(device)).mean().backward()
            optimizer.step()
            schedule.step()
        with torch.no_grad():
            head.narrow.weight /= spread
            head.narrow.bias.sub_(head.narrow.weight @ centre)
            head.rescale(scale, torch.full((classes,), shift))
        return head

    def _token_statistics(self, depth: int) -> tuple[Tensor, Tensor]:
        every = math.ceil(len(self.training.batches) / _SCALING_BATCHES)
        sample = (batch.entering(depth) for batch in self.training.batches[::every])
        tokens = torch.cat([hidden[mask] for hidden, mask in sample])
        return tokens.mean(0), tokens.std(0).clamp(min=1e-4)
