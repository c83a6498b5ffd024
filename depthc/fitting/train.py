"""`train` from end to end: place a method's rules, train them, and measure the build."""

from __future__ import annotations

import copy
import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from depthc.backends.target import Target
from depthc.compiler import ops
from depthc.compiler.program import Program
from depthc.errors import TrainingError
from depthc.evaluation.data import Example
from depthc.evaluation.promise import Reference
from depthc.evaluation.running import sample_rows
from depthc.evaluation.scoring import truth_of
from depthc.fitting.evidence import holdout_evidence
from depthc.fitting.findings import describe_curve
from depthc.fitting.imitation import imitation_lessons
from depthc.fitting.labelling import follow_labels
from depthc.fitting.learned import Learned
from depthc.fitting.outcome import Fitted, build_policy, measure
from depthc.fitting.presets import METHODS, Methods, Preset
from depthc.fitting.probing import Probe
from depthc.fitting.recipe import BACKBONE_RATES, Recipe
from depthc.fitting.split import Split, split_for_training
from depthc.fitting.subject import Subject, step_flops
from depthc.fitting.teaching import checked_labels
from depthc.fitting.training_report import describe_training
from depthc.passes.cache_attention import CacheAttention
from depthc.passes.pipeline import finish, place_rules
from depthc.passes.split_tokens import RouteTokens
from depthc.policies.curve import Curve, Family, Point
from depthc.policies.policy import Policy
from depthc.policies.rules import AnyPath, Exit, Route, Rule, Weights, modules_of
from depthc.runtime.rows import flatten
from depthc.sources import weights_fingerprint
from depthc.training.backbone import make_backbone
from depthc.training.checkpoint import Checkpoint, Checkpoints
from depthc.training.learner import Gating, Imitator, Learner, Rates
from depthc.training.lessons import Batch, Lessons, check_varied
from depthc.training.loop import Trained, run_training
from depthc.training.objective import Objective
from depthc.training.pressure import Pressure, Work
from depthc.training.relaxed import straight_through

_GATE_RATE, _FITTED_GATE_RATE, _HEAD_RATE = 1e-4, 1e-5, 1e-3
_THRESHOLD_ROWS, _THRESHOLDS = 512, 40


@dataclass(frozen=True)
class Training:
    subject: Subject
    split: Split
    recipe: Recipe
    given: Policy | None  # The user's own rules, in place of a method's.
    checkpoints: Checkpoints

    @classmethod
    def of(
        cls,
        subject: Subject,
        data: Sequence[Example],
        holdout: Sequence[Example] | None,
        settings: dict[str, Any],
        given: Policy | None,
        checkpoints: Checkpoints,
    ) -> Training:
        if "window" in settings:
            raise TrainingError("A window is for language models; a classifier reads whole rows.")
        split = split_for_training(data, holdout, subject)
        return cls(subject, split, Recipe.of(settings), given, checkpoints)

    def learn(self) -> Learned:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.recipe.seed)
            preset = self._preset()
            checkpoint = self._checkpoint(preset)
            rules, trained = self._train(preset, checkpoint)
        method = "policy" if self.given else self.recipe.method
        recipe = replace(self.recipe, backbone=preset.backbone, method=method)
        return Learned(rules, recipe, trained, checkpoint, preset.sets_thresholds)

    def run(self, target: Target) -> Fitted:
        subject, task = self.subject, self.subject.task
        examples, held_out = map(list, zip(*self.split.holdout, strict=True))
        truth = truth_of(task, examples)
        learned = self.learn()
        policy, point = Policy(*learned.rules), 0
        if learned.sets_thresholds:
            curve, point = self._threshold_curve(learned.rules)
            policy = Policy(curve=curve).at(point)

        outcome = measure(subject, build_policy(subject, policy, target), policy, held_out)
        learned.check_gates(outcome)
        readings = subject.original_readings(held_out)
        reference = Reference(task, subject.scoring.answers(held_out, readings), truth)
        quality = reference.measure(outcome.answers) | reference.intervals(outcome.answers)
        findings = describe_training(outcome, quality, learned, self.split)
        findings |= holdout_evidence(subject, outcome, self.split.holdout, reference, readings)
        if policy.curve is not None:
            probe = Probe(subject, target, held_out)
            findings["point"] = point
            findings["curve"] = describe_curve(policy.curve, probe, reference)
        return Fitted(outcome.build, policy, findings)

    @property
    def _rows(self) -> list[Any]:
        return flatten(row for _, row in self.split.fit)

    def _preset(self) -> Preset:
        if self.given is None:
            preset = METHODS[self.recipe.method](Methods(self.subject, self.recipe, self._rows))
        elif any(isinstance(rule, AnyPath | Route | Weights) for rule in self.given.rules):
            raise TrainingError(
                "train takes a policy of Chain, Parallel, Skip, Loop, Exit, Merge and Retry, and "
                "starts from the model's own weights. Leave out its AnyPath, Route and Weights."
            )
        else:
            # Rule by rule, so that a module in two rules becomes two that learn apart.
            preset = Preset([copy.deepcopy(rule) for rule in self.given.rules])
        return replace(preset, backbone=self.recipe.backbone or preset.backbone)

    def _checkpoint(self, preset: Preset) -> Checkpoint:
        rules = preset.rules, weights_fingerprint(*(m for r in preset.rules for m in modules_of(r)))
        rows = [(row.key, example.label) for example, row in self.split.fit]
        stack = self.subject.captured.origin.stack
        return self.checkpoints.of_run(
            self.subject.source.fingerprint, type(self).__name__, stack, self.recipe, rules, rows
        )

    def _train(self, preset: Preset, checkpoint: Checkpoint) -> tuple[list[Rule], Trained | None]:
        """The preset's rules, trained, with one more for the backbone's new weights."""
        recipe, subject = self.recipe, self.subject
        backbone = make_backbone(preset.backbone, subject.source, subject.captured)
        program = place_rules(backbone.program, Policy(*([] if preset.drop_rate else preset.rules)))
        gated = any(isinstance(op, ops.SpanControl) for op in program.body)
        if recipe.penalty is not None and not gated:
            raise TrainingError("A penalty acts on skip and loop gates, and there are none here.")
        has_modules = any(modules_of(rule) for rule in preset.rules)
        if recipe.epochs == 0 or (preset.backbone == "frozen" and not has_modules):
            return list(preset.rules), None
        # With drops, any block may be the last, so none is narrowed.
        program = RouteTokens()(CacheAttention()(program)) if preset.drop_rate else finish(program)

        lessons = self._lessons()
        batches = self._batches(lessons, preset.drop_rate)
        # A frozen model has no dense stage to warm up in.
        warmup_steps = int(recipe.warmup * len(batches)) * (preset.backbone != "frozen")
        gating = self._gating(program, warmup_steps, preset.fitted_gates) if gated else None
        gate_rate = _FITTED_GATE_RATE if preset.fitted_gates else _GATE_RATE
        rates = Rates(
            _or(recipe.learning_rate, BACKBONE_RATES[preset.backbone]),
            _or(recipe.gate_learning_rate, gate_rate if gated else _HEAD_RATE),
        )
        learner = self._learner(program, lessons, gating)
        trained = run_training(learner, batches, rates, checkpoint)
        shipped = (
            place_rules(backbone.program, Policy(*preset.rules)) if preset.drop_rate else program
        )
        return [*backbone.learned(shipped), *preset.rules], trained

    @property
    def _imitates(self) -> bool:
        return not self.subject.answers_rows or self.subject.task.of_parts is not self.subject.task

    def _learner(self, program: Program, lessons: Lessons, gating: Gating | None) -> Learner:
        task = self.subject.task
        if self._imitates:
            return Imitator(program, lessons, task, gating)
        return Learner(program, lessons, Objective(task), gating)

    def _lessons(self) -> Lessons:
        """The labels, where the task can learn from them. Otherwise the original's outputs."""
        task = self.subject.task
        if self._imitates:
            lessons = imitation_lessons(self.subject, self._rows)
            follow_labels(task, self.split.fit, lessons)
            return lessons
        if (truth := checked_labels(task, self.split.fit)) is not None:
            targets = torch.from_numpy(truth).float()
        else:
            logits = np.asarray(self.subject.original_readings(self._rows))
            check_varied(task, task.decide(logits), "The model's own answers")
            targets = Objective(task).targets(torch.from_numpy(logits))
        return Lessons(self.subject.encoder, self._rows, targets)

    def _batches(self, lessons: Lessons, drop_rate: float) -> list[Batch]:
        recipe, rng = self.recipe, random.Random(self.recipe.seed)
        everyone, blocks = range(len(lessons.rows)), range(self.subject.block_count)
        epochs = [
            lessons.epoch(everyone, recipe.batch_size, rng) for _ in range(math.ceil(recipe.epochs))
        ]
        steps = math.ceil(sum(map(len, epochs)) * recipe.epochs / len(epochs))

        def dropped() -> frozenset[int]:
            drawn = frozenset(block for block in blocks if rng.random() < drop_rate)
            return drawn if len(drawn) < len(blocks) else drawn - {0}

        chosen = itertools.islice(itertools.chain(*epochs), steps)
        return [Batch(rows, dropped=dropped()) for rows in chosen]

    def _gating(self, program: Program, warmup_steps: int, fitted: bool) -> Gating:
        """A target is a share of the FLOPs. A penalty is on the share of blocks, as published."""
        recipe, body = self.recipe, program.body
        if recipe.penalty is None:
            dense = step_flops(self.subject.dense_plan, self._rows).sum()
            plan = Target().plan(program)
            # A token pays for its keys whether it takes a turn or not.
            keys = np.array([step.keys_cost for step in plan]) / dense
            if program.routes_tokens:
                keys = (
                    step_flops([replace(step, token_cost=0) for step in plan], self._rows) / dense
                )
            embedding, *prices, head = step_flops(plan, self._rows) / dense - keys
            outside = embedding + head + keys @ [step.cap for step in plan]
            target = recipe.share
        else:
            count = self.subject.block_count
            prices = [len(op.blocks) * (0.5 if op.part else 1) / count for op in body]
            outside, target = 0, None
        gated = {
            i: float(prices[i]) for i, op in enumerate(body) if isinstance(op, ops.SpanControl)
        }
        work = Work(float(outside + sum(prices) - sum(gated.values())), gated)
        least = work.fixed + sum(p for i, p in gated.items() if isinstance(body[i], ops.Loop))
        if target is not None and target <= least:
            raise TrainingError(
                f"{target:.0%} of the FLOPs is out of reach: with every gate shut, {least:.0%} "
                "still run. Ask for a larger share."
            )
        decide = torch.sigmoid if recipe.soft_gates else straight_through
        return Gating(
            Pressure(work, recipe.penalty, target, descends=not fitted), warmup_steps, decide
        )

    def _threshold_curve(self, rules: Sequence[Rule]) -> tuple[Curve, int]:
        """Points with one threshold for all exits, and the one nearest the share of blocks."""
        exits = [rule for rule in rules if isinstance(rule, Exit)]
        family = Family([rule for rule in rules if not isinstance(rule, Exit)], exits)
        probe = Probe(self.subject, Target(), sample_rows(self._rows, _THRESHOLD_ROWS))
        margins = probe.watch(family).margins
        levels = np.unique(np.quantile(margins, np.linspace(0, 1, _THRESHOLDS), method="lower"))
        points = [Point(family, [level] * len(exits)) for level in levels[::-1].tolist()]
        wanted = self.recipe.share * self.subject.block_count
        nearest = int(np.argmin([abs(probe.mean_blocks(point) - wanted) for point in points]))
        return Curve(points, self.split.data_digest, self.split.held_out_of_data), nearest


def _or(given: float | None, default: float) -> float:
    return default if given is None else given
