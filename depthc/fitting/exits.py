"""Teaches a head after each block to give the original's answer, and finds how far to trust it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from depthc.fitting.observe import Observations, fitting_device
from depthc.fitting.thresholds import ExitEvidence
from depthc.policies.gates import LabelMargin, Margin
from depthc.policies.heads import TokenHead
from depthc.policies.rules import Exit
from depthc.progress import track
from depthc.runtime.classifier import Classifier

_EPOCHS = 3
_LEAST_STEPS = 300
_LEARNING_RATE = 2.5e-3
_WEIGHT_DECAY = 0.1
_SCALING_BATCHES = 32
_MOST_CLASS_WEIGHT = 10


@dataclass(frozen=True)
class ExitFitter:
    classifier: Classifier
    training: Observations
    calibration: Observations  # Rows that train no head.

    def fit(self) -> tuple[list[Exit], ExitEvidence]:
        """An exit after every block but the last. Their thresholds are still to be set."""
        gate = LabelMargin() if self.classifier.multi_label else Margin()
        exits, margins, risks = [], [], []
        for block in track(range(len(self.training.batches[0].streams) - 1), "Fitting exits"):
            with torch.random.fork_rng(devices=[]), torch.enable_grad():
                torch.default_generator.manual_seed(block)
                head = self._train(block + 1)
                logits = self._calibrate(head, self.calibration.apply(head, block + 1))
                margins.append(gate(logits))
                risks.append(self._risks(logits, margins[-1]))
            exits.append(Exit(block, head.cpu().eval(), 0, gate))
        return exits, ExitEvidence(torch.stack(margins).numpy(), torch.stack(risks).numpy())

    def _train(self, depth: int) -> TokenHead:
        """Inputs and targets are standardised in training, and that is folded into the weights."""
        batches, device = self.training.batches, fitting_device()
        centre, spread = self._token_statistics(depth)
        scale = float(self._centred(self.training.logits).std().clamp(min=1e-3))
        classes = len(self.classifier.labels)
        head = TokenHead(len(centre), classes, inner=64 if classes <= 32 else 128).to(device)
        steps = max(_EPOCHS * len(batches), _LEAST_STEPS)
        optimizer = torch.optim.AdamW(head.parameters(), weight_decay=_WEIGHT_DECAY, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, _LEARNING_RATE, steps, pct_start=0.1, cycle_momentum=False
        )
        weigh = self._row_weights()
        epochs = (torch.randperm(len(batches)).tolist() for _ in itertools.count())
        for index in itertools.islice(itertools.chain.from_iterable(epochs), steps):
            hidden, mask = batches[index].entering(depth)
            found, wanted = head(hidden.sub_(centre).div_(spread), mask), batches[index].logits
            # The logits' values say far more about a row than the answer alone does.
            loss = (found - self._centred(wanted).to(device) / scale).square().mean(1)
            loss = loss + self._cross_entropy(found * scale, wanted.to(device)) / scale
            optimizer.zero_grad()
            (loss * weigh(wanted).sqrt().to(device)).mean().backward()
            optimizer.step()
            schedule.step()
        with torch.no_grad():
            head.narrow.weight /= spread
            head.narrow.bias.sub_(head.narrow.weight @ centre)
            _rescale(head, torch.tensor(scale), torch.zeros(classes))
        return head

    def _calibrate(self, head: TokenHead, logits: Tensor) -> Tensor:
        """Scale and shift the head's logits, so that its probabilities match the original's."""
        wanted = self.calibration.logits

        def loss(change: Tensor) -> Tensor:
            calibrated = logits * change[0].exp() + change[1:]
            prior = change.square().sum() / len(logits)
            return self._cross_entropy(calibrated, wanted).mean() + prior

        change = _minimise(loss, 1 + logits.shape[1])
        _rescale(head, change[0].exp(), change[1:])
        return logits * change[0].exp() + change[1:]

    def _risks(self, logits: Tensor, margins: Tensor) -> Tensor:
        """The chance of a changed answer, as a logistic curve in the margin.

        A smooth curve lets thresholds be set where few rows change. Rare classes count for more.
        """
        wanted, decide = self.calibration.logits, self.classifier.decide
        changed = torch.from_numpy((decide(logits.numpy()) != decide(wanted.numpy())).any(1))
        weights = torch.where(changed, self._row_weights()(wanted), 1.0)
        # Two made-up rows keep the curve finite when no answer changes: a tie is a coin toss.
        x = torch.cat([margins, torch.zeros(2)]) / margins.mean().clamp(min=1e-6)
        y = torch.cat([changed.float(), torch.tensor([0.0, 1.0])])
        weights = torch.cat([weights, torch.ones(2)])

        def loss(line: Tensor) -> Tensor:
            fit = functional.binary_cross_entropy_with_logits(line[0] * x + line[1], y, weights)
            return fit + 0.01 * line[0] ** 2 / len(x)

        slope, offset = _minimise(loss, 2)
        return torch.sigmoid(slope * x[:-2] + offset)

    def _token_statistics(self, depth: int) -> tuple[Tensor, Tensor]:
        every = math.ceil(len(self.training.batches) / _SCALING_BATCHES)
        sample = (batch.entering(depth) for batch in self.training.batches[::every])
        tokens = torch.cat([hidden[mask] for hidden, mask in sample])
        return tokens.mean(0), tokens.std(0).clamp(min=1e-4)

    def _row_weights(self) -> Callable[[Tensor], Tensor]:
        """From a batch's logits to how much rarer than average each row's rarest class is."""
        counts = self.classifier.decide(self.training.logits.numpy()).sum(0) + 1
        by_class = np.clip(counts.mean() / counts, 1, _MOST_CLASS_WEIGHT).astype(np.float32)
        return lambda logits: torch.from_numpy(
            (self.classifier.decide(logits.numpy()) * by_class).max(1).clip(min=1)
        )

    def _centred(self, logits: Tensor) -> Tensor:
        return logits if self.classifier.multi_label else logits - logits.mean(1, keepdim=True)

    def _cross_entropy(self, logits: Tensor, wanted: Tensor) -> Tensor:
        if self.classifier.multi_label:
            terms = functional.binary_cross_entropy_with_logits
            return terms(logits, wanted.sigmoid(), reduction="none").sum(1)
        return functional.cross_entropy(logits, wanted.softmax(1), reduction="none")


@torch.no_grad()
def _rescale(head: TokenHead, scale: Tensor, shift: Tensor) -> None:
    head.answer.weight *= float(scale)
    head.answer.bias.mul_(float(scale)).add_(shift.to(head.answer.bias.device))


def _minimise(loss: Callable[[Tensor], Tensor], size: int) -> Tensor:
    point = torch.zeros(size, requires_grad=True)
    optimizer = torch.optim.LBFGS([point], max_iter=50, line_search_fn="strong_wolfe")

    def step() -> Tensor:
        optimizer.zero_grad()
        value = loss(point)
        value.backward()
        return value.detach()

    optimizer.step(step)
    return point.detach()
