"""A Program with its loss: the module that the training loop steps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from depthc.compiler.modules import source_weights
from depthc.compiler.ops import SpanControl
from depthc.compiler.piece import Piece
from depthc.compiler.program import Program
from depthc.policies.gates import PooledLinear, SemanticGate
from depthc.training.divergence import divergence
from depthc.training.lessons import Batch, Lessons
from depthc.training.pressure import Pressure
from depthc.training.relaxed import Decide, held_open, run_relaxed, straight_through

Answers = Sequence[Sequence[Tensor]]  # The outputs of each exit, and then of the head.

# The weight that adds to a gate's score. In a user's own gate there may be none.
_SCORE_BIASES = {SemanticGate: "score.bias", PooledLinear: "linear.bias"}


@dataclass(frozen=True)
class Rates:
    backbone: float
    added: float  # For gates and exit heads.
    decay: float = 0.01


@dataclass(frozen=True)
class Gating:
    pressure: Pressure
    warmup_steps: int = 0  # In these the gates are held open, and the dense model is trained.
    decide: Decide = straight_through


class Learner(nn.Module):
    def __init__(
        self, program: Program, lessons: Lessons, objective: Any, gating: Gating | None = None
    ) -> None:
        super().__init__()
        self.program = program
        self.lessons = lessons
        self.objective = objective
        self.gating = gating
        self.pressure = gating.pressure if gating else None
        for source, weights in self._added():
            learns = {name for name, weight in source.named_parameters() if weight.requires_grad}
            for name, weight in weights.items():
                weight.requires_grad_(name in learns)

    def forward(self, batch: Batch, step: int) -> Tensor:
        """[rows, 3]: each row's loss, its work, and the share of its gates that opened."""
        feed = self.lessons.encoder.feed([self.lessons.rows[index] for index in batch.rows])
        inputs = self.program.tensors(feed)
        gating = self._gating_at(step)
        run = run_relaxed(self.program, inputs, batch, gating.decide if gating else held_open)
        loss = self._loss(run.answers, batch, feed)
        if gating is None:
            return torch.stack([loss, torch.ones_like(loss), torch.ones_like(loss)], dim=1)
        work = gating.pressure.work.of(run.turns)
        opened = torch.stack(run.opened).mean(0)
        return torch.stack([loss + gating.pressure(work), work, opened], dim=1)

    def _loss(self, answers: Answers, batch: Batch, feed: Any) -> Tensor:
        targets = self.lessons.targets[batch.rows].to(answers[0][0].device)
        return torch.stack([self.objective.loss(a[0].float(), targets) for a in answers]).sum(0)

    def after_step(self, work: float, opened: float, step: int, steps: int) -> None:
        if gating := self._gating_at(step):
            start, biases = gating.warmup_steps, list(self._gate_biases())
            gating.pressure.update(work, opened, step - start, steps - start, biases)

    def parameter_groups(self, rates: Rates) -> list[dict[str, Any]]:
        added = {weight for _, weights in self._added() for weight in weights.values()}
        groups: dict[tuple[float, bool], list[Tensor]] = {}
        for weight in self.trainable:
            rate = rates.added if weight in added else rates.backbone
            groups.setdefault((rate, weight.ndim > 1), []).append(weight)
        return [
            {"params": weights, "lr": rate, "weight_decay": rates.decay * is_matrix}
            for (rate, is_matrix), weights in groups.items()
        ]

    @property
    def trainable(self) -> Sequence[Tensor]:
        return [weight for weight in self.parameters() if weight.requires_grad]

    def write_back(self) -> None:
        """Give the policy's own gates and heads what their pieces have learned."""
        for source, weights in self._added():
            source.load_state_dict(weights, strict=False)

    def _gating_at(self, step: int) -> Gating | None:
        return self.gating if self.gating and step >= self.gating.warmup_steps else None

    def _gate_biases(self) -> Iterator[Tensor]:
        for gate in (op.gate for op in self.program.body if isinstance(op, SpanControl)):
            if name := _SCORE_BIASES.get(type(gate.meta["source"])):
                yield source_weights(gate)[name]

    def _added(self) -> Iterator[tuple[nn.Module, dict[str, Tensor]]]:
        for piece in self.program.modules():
            if isinstance(piece, Piece) and "source" in piece.meta:
                yield piece.meta["source"], source_weights(piece)


class Imitator(Learner):
    """Its objective is a task, and its lessons' targets are the original's outputs, by name."""

    def _loss(self, answers: Answers, batch: Batch, feed: Any) -> Tensor:
        signature, device = self.program.signature, answers[0][0].device
        rows = [self.lessons.targets[row] for row in batch.rows]
        wanted = {
            name: pad_sequence([torch.tensor(row[name]) for row in rows], True).to(device)
            for name in rows[0]
        }
        real = torch.tensor(signature.real(feed) if signature.padding else True, device=device)
        named = (dict(zip(signature.outputs, own, strict=True)) for own in answers)
        return torch.stack([divergence(self.objective, own, wanted, real) for own in named]).sum(0)


class LanguageLearner(Learner):
    """Its lessons' targets are each window's next tokens, and its figures are means by window."""

    def forward(self, batch: Batch, step: int) -> Tensor:
        by_window = super().forward(batch, step).split(self._lengths(batch))
        return torch.stack([figures.mean(0) for figures in by_window])

    def _loss(self, answers: Answers, batch: Batch, feed: Any) -> Tensor:
        ((logits,),), rows = answers, zip(batch.rows, self._lengths(batch), strict=True)
        wanted = torch.cat([self.lessons.targets[row, :length] for row, length in rows])
        return self.objective.loss(logits.squeeze(1).float(), wanted.to(logits.device))

    def _lengths(self, batch: Batch) -> list[int]:
        return [len(self.lessons.rows[row].ids) for row in batch.rows]
