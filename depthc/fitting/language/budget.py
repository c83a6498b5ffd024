"""Budget for a language model. Its answer is its likeliest next token, at every place in a text."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from depthc.backends.target import Build, Target
from depthc.errors import PolicyError
from depthc.evaluation.language.promise import worst_loss
from depthc.evaluation.language.timing import decoding_costs, time_generation
from depthc.fitting.budget import Budget
from depthc.fitting.findings import describe
from depthc.fitting.judge import Judge, Verdict, estimated_gain
from depthc.fitting.language.pricing import paying_gates
from depthc.fitting.language.reading import Reading
from depthc.fitting.language.texts import WINDOW, split_text
from depthc.fitting.language.training import Imitation, LanguageTraining, language_recipe
from depthc.fitting.outcome import Fitted, Outcome
from depthc.fitting.selection import passing_prefix
from depthc.fitting.subject import Subject
from depthc.fitting.tuning import stage_tokens
from depthc.fitting.workshop import Workshop
from depthc.passes.pipeline import apply_policy
from depthc.policies.policy import Policy
from depthc.policies.rules import Rule, Skip, Weights
from depthc.runtime.generation import Decoding, exactly
from depthc.runtime.staged.costs import Costs
from depthc.runtime.timer import speedup

_LEAST_HELD_OUT = 16  # Windows: with fewer, their spread is not known well enough.
_TRAINED_SHARES = {False: 0.9, True: 0.8}  # Of the FLOPs, by whether the blocks are tuned.
# Added to every gate's score, from the safest point to the boldest.
_SHIFTS = (8, 4, 2, 1, 0.5, 0, -0.5, -1, -2, -4)
_PRICED_WINDOWS = 4
_TIMED_ROWS, _TIMED_TOKENS, _TIMED_ROUNDS = 2, 32, 3


def fit_language(budget: Budget, subject: Subject, target: Target) -> Fitted:
    if budget.curve is not None or budget.promise.metric not in (None, "accuracy"):
        raise PolicyError("A language model's Budget has no curve, and its one metric is accuracy.")
    split = split_text(budget.data, budget.holdout, subject.encoder, WINDOW, _LEAST_HELD_OUT)
    room = math.ceil(stage_tokens(subject, [row for _, row in split.fit]) / WINDOW / 2)
    split = replace(split, fit=split.fit[:room])
    # Gates that learn from the text would leave the original's answers, even for better ones.
    kind = Imitation if budget.promise.max_drop is None else LanguageTraining
    backbone = "lora" if budget.tune else "frozen"
    recipe = language_recipe(flops=_TRAINED_SHARES[budget.tune], backbone=backbone)
    rules = kind(subject, split, recipe, None, budget.checkpoints, drops_blocks=False).learn().rules
    promise, reading = budget.promise, Reading(subject, split.holdout)
    workshop = Workshop(subject, target)

    def trial(policy: Policy) -> str | None:
        scored = reading.interpreted(apply_policy(subject.captured, policy), "Trying a setting")
        return promise.excess(worst_loss(promise, scored, reading.original))

    def test(build: Build, policy: Policy) -> Verdict:
        outcome, scored = reading.measure(build, policy)
        loss = worst_loss(promise, scored, reading.original)
        return Verdict(outcome, reading.quality(scored), loss, promise.excess(loss))

    def gain(outcome: Outcome) -> float:
        batches = _prompts(reading, budget.batch_size)
        if budget.costs is None:
            return _decoding_gain(outcome.build, workshop.dense, batches)
        return estimated_gain(outcome, budget.costs, lambda e: _start(e, batches[0]).finish())

    points = (_shifted(rules, shift) for shift in _SHIFTS)
    if costs := budget.costs or _measured_costs(workshop, reading, budget.batch_size):
        sample = Reading(subject, split.fit[:_PRICED_WINDOWS])
        points = (paying_gates(p, sample, costs, budget.batch_size) for p in points)
    verdict = Judge(workshop, test, gain).best(*passing_prefix(points, trial))
    findings = describe(verdict, budget, split, "approximate t")
    return Fitted(verdict.outcome.build, verdict.outcome.policy, findings)


@torch.no_grad()
def _shifted(rules: Sequence[Rule], shift: float) -> Policy:
    skips: list[Any] = [copy.deepcopy(rule) for rule in rules if isinstance(rule, Skip)]
    for skip in skips:
        skip.gate.score.bias += shift
    return Policy(*(rule for rule in rules if isinstance(rule, Weights)), *skips)


def _prompts(reading: Reading, size: int) -> list[list[Sequence[int]]]:
    """In batches."""
    rows = [tokens.ids for _, tokens in reading.rows]
    length = min(_TIMED_TOKENS, len(rows[0]) // 2)
    prompts = [rows[index % len(rows)][:length] for index in range(_TIMED_ROWS * size)]
    return [prompts[start : start + size] for start in range(0, len(prompts), size)]


def _start(engine: Any, batch: Sequence[Sequence[int]]) -> Decoding:
    return Decoding(engine, batch, exactly(len(batch[0])), routes_by_prompt=False)


def _decoding_gain(gated: Build, dense: Build, batches: Sequence[Any]) -> float:
    builds = {"gated": gated, "dense": dense}
    starts = {name: functools.partial(_start, build.engine) for name, build in builds.items()}
    if gated.target.device != "cpu":  # So that every shape has its graph.
        time_generation(starts, batches, 1)
    seconds = time_generation(starts, batches, _TIMED_ROUNDS)
    return speedup(seconds["dense"].decode, seconds["gated"].decode)["median"]


def _measured_costs(workshop: Workshop, reading: Reading, size: int) -> Costs | None:
    if not workshop.target.has_its_gpu:
        return None
    engines, blocks = {"compiled": workshop.dense.engine}, {"compiled": reading.subject.block_count}
    return decoding_costs(engines, _prompts(reading, size), _start, blocks)
