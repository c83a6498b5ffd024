"""Lessons that are the original's own outputs, and a copy of the model that learns them."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from depthc.evaluation.running import READINGS
from depthc.fitting.augment import rewordings, variations
from depthc.fitting.split import Item
from depthc.fitting.subject import Subject
from depthc.fitting.tuning import planned_steps
from depthc.passes.pipeline import place_rules, run_passes
from depthc.passes.split_tokens import RouteTokens
from depthc.policies.policy import Policy
from depthc.policies.rules import Rule, Weights, modules_of
from depthc.runtime.rows import Row, flatten
from depthc.runtime.tasks import Task
from depthc.runtime.tasks.base import Outputs
from depthc.sources import weights_fingerprint
from depthc.training.backbone import Backbone, parameter_names
from depthc.training.checkpoint import Checkpoints
from depthc.training.divergence import taught_outputs
from depthc.training.learner import Imitator, Rates
from depthc.training.lessons import Batch, Lessons
from depthc.training.loop import run_training

BatchOf = Callable[[list[int], random.Random], Batch]

_MOST_NEW_A_ROW = 1
_EPOCHS = 4
_RATE_TIMES_WIDTH, _HEAD_RATE = 0.04, 5e-4  # Narrower models take larger steps.


@dataclass(frozen=True)
class _Keeping(Task):
    names: list[str]

    def read(self, outputs: Outputs, row: Any) -> Outputs:
        return {name: outputs[name].copy() for name in self.names}


def imitation_lessons(subject: Subject, rows: Sequence[Row]) -> Lessons:
    keeping = _Keeping(taught_outputs(subject.task, subject.captured.signature.outputs))
    found = subject.interpret(subject.dense, rows, "Asking the original", keeping, roughly=True)
    return Lessons(subject.encoder, rows, found[READINGS])


def grown_lessons(subject: Subject, items: Sequence[Item], tokens: float) -> Lessons:
    """Of about that many tokens: the rows, filled up with variations of their texts."""
    room = max(1, int(tokens / np.mean([row.length for _, row in items])))
    more = int(np.clip(room - len(items), 0, _MOST_NEW_A_ROW * len(items))) // 2
    made = [*variations(subject, items, more), *rewordings(subject, items, more)]
    rows = [row for _, row in items[:room]] + subject.task.encode(subject.encoder, made)
    return imitation_lessons(subject, flatten(rows))


def imitate(
    subject: Subject,
    rules: Sequence[Rule],
    lessons: Lessons,
    tokens: float,
    checkpoints: Checkpoints,
    batch_of: BatchOf,
) -> list[Weights]:
    """New weights for the blocks, under these rules. The rules' own heads learn in place."""
    captured, rng = subject.captured, random.Random(0)
    learning = parameter_names(subject.source, *captured.plain_blocks, captured.head)
    backbone = Backbone(captured, learning)
    program = run_passes(place_rules(backbone.program, Policy(*rules)), [RouteTokens()])
    steps = planned_steps(lessons, _EPOCHS, tokens)
    batches = [batch_of(rows, rng) for rows in steps]
    heads = weights_fingerprint(*itertools.chain(*map(modules_of, rules)))
    checkpoint = checkpoints.of_run(subject.source.fingerprint, rules, heads, lessons.rows, batches)
    rates = Rates(_RATE_TIMES_WIDTH / max(subject.width, 256), _HEAD_RATE)
    run_training(Imitator(program, lessons, subject.task), batches, rates, checkpoint)
    return backbone.learned(program)
