"""`Budget(tune=True)`: an exit before the first block, then all exits trained with the blocks."""

from __future__ import annotations

import copy
import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from depthc.compiler.program import Program
from depthc.fitting.budget import Budget
from depthc.fitting.products import fitting_device
from depthc.fitting.split import Item
from depthc.fitting.subject import Subject, step_flops
from depthc.fitting.teaching import Teacher
from depthc.passes.narrow_last_block import NarrowLastBlock
from depthc.passes.pipeline import place_rules, run_passes
from depthc.policies.gates import ConstantGate
from depthc.policies.heads import LearningHead
from depthc.policies.policy import Policy
from depthc.policies.rules import Exit, Weights
from depthc.runtime.rows import Row
from depthc.sources import weights_fingerprint
from depthc.training.backbone import Backbone, parameter_names
from depthc.training.checkpoint import Checkpoints
from depthc.training.learner import Learner, Rates
from depthc.training.lessons import Batch, Lessons
from depthc.training.loop import bf16_is_faster, run_training
from depthc.training.objective import Objective

FIRST_HEAD_WIDTH = 128

_TEMPERATURE = 3.0

# The forward FLOPs that each long stage may take on a CPU without bf16, so that time is bounded
# whatever the size of the data.
_STAGE_FLOPS = 3.5e13
_MORE_WITH_BF16, _MORE_ON_A_GPU = 2, 100

_FIRST_HEAD_RATES, _FIRST_HEAD_EPOCHS = Rates(0, 2e-3, decay=0.3), 4
_FIRST_HEAD_COST = 1 / 20  # Of a token, beside the whole model's.
_JOINT_RATES, _JOINT_EPOCHS = Rates(5e-5, 5e-4), 3
_LEAST_STEPS = 100
_STEP_TOKENS = 1500


def stage_tokens(subject: Subject, rows: Sequence[Row]) -> float:
    """How many tokens of rows like these one stage may put through the whole model."""
    device = fitting_device()
    speed = _MORE_WITH_BF16 if bf16_is_faster(device, subject.width) else 1
    flops = _STAGE_FLOPS * (_MORE_ON_A_GPU if device.type == "cuda" else speed)
    return float(flops / step_flops(subject.dense_plan, rows).sum() * _mean_length(rows))


def planned_steps(lessons: Lessons, epochs: int, tokens: float) -> Iterator[list[int]]:
    """Each step's rows, until either the epochs or the tokens are spent."""
    rng, count, length = random.Random(0), len(lessons.rows), _mean_length(lessons.rows)
    rows = min(epochs * count, tokens / length)
    size = int(np.clip(min(_STEP_TOKENS / length, rows / _LEAST_STEPS), 1, 128))
    passes = (lessons.epoch(range(count), size, rng) for _ in itertools.count())
    return itertools.islice(itertools.chain.from_iterable(passes), max(int(rows / size), 1))


@dataclass(frozen=True)
class Tuner:
    subject: Subject
    lessons: Lessons
    objective: Objective
    checkpoints: Checkpoints
    tokens: float

    @classmethod
    def of(
        cls,
        subject: Subject,
        budget: Budget,
        rows: Sequence[Item],
        truth: np.ndarray | None,
        answered: dict[Row, Tensor],
    ) -> Tuner:
        objective = Objective(subject.task, _TEMPERATURE)
        tokens = stage_tokens(subject, [row for _, row in rows])
        teacher = Teacher(subject, objective, budget.checkpoints, tokens)
        lessons = teacher.lessons(rows, answered, truth, budget.promise.max_drop is not None)
        return cls(subject, lessons, objective, budget.checkpoints, tokens)

    def train_first_head(self, head: LearningHead) -> None:
        """No block runs, so it can afford every lesson, several times."""
        program = self._with_exits(Backbone(self.subject.captured, ()), {0: head})
        rows = planned_steps(self.lessons, _FIRST_HEAD_EPOCHS, self.tokens / _FIRST_HEAD_COST)
        self._run(program, [Batch(step, depth=0) for step in rows], _FIRST_HEAD_RATES, [head])

    def train_jointly(
        self, heads: Sequence[LearningHead]
    ) -> tuple[list[Weights], list[LearningHead]]:
        """Copies of the blocks and of the heads that follow them. The embedding stays as it is."""
        source, captured = self.subject.source, self.subject.captured
        backbone = Backbone(captured, parameter_names(source, *captured.body, captured.head))
        heads = copy.deepcopy(list(heads))
        program = self._with_exits(backbone, dict(enumerate(heads, start=1)))
        # Early blocks have the most to learn, so every other step stops half way.
        depths = itertools.cycle([max(self.subject.block_count // 2, 1), None])
        batches = list(map(Batch, planned_steps(self.lessons, _JOINT_EPOCHS, self.tokens), depths))
        self._run(program, batches, _JOINT_RATES, heads)
        return backbone.learned(program), heads

    def _with_exits(self, backbone: Backbone, by_depth: dict[int, LearningHead]) -> Program:
        exits = [Exit(depth - 1, head, 0, ConstantGate(0)) for depth, head in by_depth.items()]
        return run_passes(place_rules(backbone.program, Policy(*exits)), [NarrowLastBlock()])

    def _run(
        self, program: Program, batches: list[Batch], rates: Rates, heads: Sequence[LearningHead]
    ) -> None:
        lessons = self.lessons
        checkpoint = self.checkpoints.of_run(
            self.subject.source.fingerprint,
            weights_fingerprint(*heads),
            (lessons.rows, lessons.targets.tolist(), len(batches), rates),
        )
        run_training(Learner(program, lessons, self.objective), batches, rates, checkpoint)


def _mean_length(rows: Sequence[Row]) -> float:
    return float(np.mean([row.length for row in rows]))
