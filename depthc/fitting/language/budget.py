"""Budget for a language model. Its answer is its likeliest next token, at every place in a text."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy import stats

from depthc.backends.target import Build, Target
from depthc.errors import PolicyError
from depthc.evaluation.language.likelihood import Scored
from depthc.evaluation.language.timing import time_generation
from depthc.evaluation.promise import Promise
from depthc.evaluation.report import environment
from depthc.fitting import fit
from depthc.fitting.budget import Budget
from depthc.fitting.findings import data_notes, quality_text, row_counts, work_text
from depthc.fitting.language.reading import Reading
from depthc.fitting.language.texts import WINDOW, split_text
from depthc.fitting.language.training import Imitation, LanguageTraining, language_recipe
from depthc.fitting.outcome import Fitted, Outcome, build_policy
from depthc.fitting.split import Split
from depthc.fitting.subject import Subject
from depthc.fitting.tuning import stage_tokens
from depthc.passes.pipeline import apply_policy
from depthc.policies.policy import Policy
from depthc.policies.rules import Rule, Skip, Weights
from depthc.runtime.generation import Decoding, exactly
from depthc.runtime.timer import speedup

_LEAST_HELD_OUT = 16  # Windows: with fewer, their spread is not known well enough.
_TRAINED_SHARES = {False: 0.9, True: 0.8}  # Of the FLOPs, by whether the blocks are tuned.
# Added to every gate's score, from the safest point to the boldest.
_SHIFTS = (8, 4, 2, 1, 0.5, 0, -0.5, -1, -2, -4)
_TIMED_ROWS, _TIMED_TOKENS, _TIMED_ROUNDS = 2, 32, 3


def fit_language(budget: Budget, subject: Subject, target: Target) -> Fitted:
    if budget.curve is not None or budget.promise.metric not in (None, "accuracy"):
        raise PolicyError("A language model's Budget has no curve, and its one metric is accuracy.")
    split = split_text(budget.data, budget.holdout, subject.encoder, WINDOW, _LEAST_HELD_OUT)
    room = math.ceil(stage_tokens(subject, [row for _, row in split.fit]) / WINDOW / 2)
    split = replace(split, fit=split.fit[:room])
    judge = _Judge(budget, subject, Reading(subject, split.holdout))
    # Gates that learn from the text would leave the original's answers, even for better ones.
    kind = Imitation if budget.promise.max_drop is None else LanguageTraining
    backbone = "lora" if budget.tune else "frozen"
    recipe = language_recipe(flops=_TRAINED_SHARES[budget.tune], backbone=backbone)
    rules = kind(subject, split, recipe, None, budget.checkpoints).learn().rules
    outcome, scored = judge.best([_shifted(rules, shift) for shift in _SHIFTS], target)
    return Fitted(outcome.build, outcome.policy, judge.describe(outcome, scored, split))


def worst_loss(promise: Promise, scored: Sequence[Scored], original: Sequence[Scored]) -> float:
    """An upper confidence bound, from Student's t over windows.

    The tokens of a window are far from independent, so counting them would prove too much.
    """

    def lost(ours: Scored, theirs: Scored) -> int:
        if promise.max_drop is None:
            return int((ours.picks != theirs.picks).sum())
        return int((theirs.picks == ours.tokens).sum() - (ours.picks == ours.tokens).sum())

    losses, sizes = np.array(list(map(lost, scored, original))), [len(s.tokens) for s in scored]
    rate = losses.sum() / sum(sizes)
    error = stats.sem(losses - rate * np.array(sizes)) / np.mean(sizes)
    return float(rate + stats.t.ppf(promise.confidence, len(sizes) - 1) * error)


@torch.no_grad()
def _shifted(rules: Sequence[Rule], shift: float) -> Policy:
    skips: list[Any] = [copy.deepcopy(rule) for rule in rules if isinstance(rule, Skip)]
    for skip in skips:
        skip.gate.score.bias += shift
    return Policy(*(rule for rule in rules if isinstance(rule, Weights)), *skips)


@dataclass(frozen=True)
class _Judge:
    budget: Budget
    subject: Subject
    reading: Reading

    def best(self, policies: Sequence[Policy], target: Target) -> tuple[Outcome, list[Scored]]:
        """Tests from the safest until one fails, and then holds the real build to the promise."""
        passed, why = [], None
        for policy in policies:
            program = apply_policy(self.subject.captured, policy)
            if why := self._failure(self.reading.interpreted(program, "Trying a setting")):
                break
            passed.append(policy)
        dense = build_policy(self.subject, Policy(), target)
        for policy in reversed(passed):
            outcome, scored = self.reading.measure(
                build_policy(self.subject, policy, target), policy
            )
            if not (why := self._failure(scored)):
                if (gain := self._gain(outcome.build, dense)) >= fit.MIN_SPEEDUP:
                    return replace(outcome, speedup=gain), scored
                return self._dense(
                    dense, f"the best gates that keep the promise ran at {gain:.2f}x its speed"
                )
        return self._dense(dense, f"with the safest gates, {why}")

    def describe(self, outcome: Outcome, scored: list[Scored], split: Split) -> dict[str, Any]:
        promise = self.budget.promise
        found = {
            "promise": asdict(promise),
            "test": "approximate t, over windows",
            **row_counts(split),
            "tuned": any(isinstance(rule, Weights) for rule in outcome.policy.rules),
            "holdout": self.reading.quality(scored),
            "worst_loss": worst_loss(promise, scored, self.reading.original),
            **{
                name: getattr(outcome, name)
                for name in ("mean_blocks", "flops_share", "speedup", "dense_because")
            },
            "batch_size": self.budget.batch_size,
            "environment": environment(outcome.build.target.threads),
        }
        return found | {"summary": list(self._summary(found))}

    def _summary(self, found: dict[str, Any]) -> Iterator[str]:
        if found["dense_because"]:
            yield f"This is the dense model, because {found['dense_because']}."
        else:
            work = work_text(found, self.subject.block_count)
            yield f"{work}: {found['speedup']:.2f}x the dense decoding speed, in a short timing."
        if found["tuned"]:
            yield "The blocks' weights are tuned copies of the original's."
        yield (
            f"Promise: {self.budget.promise} ({found['test']}). It covers the next token in text "
            "like the holdout. A generated text parts from the original's at its first change."
        )
        holdout = found["holdout"]
        yield f"On {holdout['tokens']:,} held-out tokens: {quality_text(holdout)}."
        yield from data_notes(found)

    def _dense(self, build: Build, why: str) -> tuple[Outcome, list[Scored]]:
        outcome, scored = self.reading.measure(build, Policy())
        if (failure := self._failure(scored)) and build.target.precision != "fp32":
            exact = build_policy(self.subject, Policy(), replace(build.target, precision="fp32"))
            return self._dense(exact, f"with every block in {build.target.precision}, {failure}")
        return replace(outcome, dense_because=why), scored

    def _failure(self, scored: Sequence[Scored]) -> str | None:
        promise = self.budget.promise
        return promise.excess(worst_loss(promise, scored, self.reading.original))

    def _gain(self, gated: Build, dense: Build) -> float:
        size, rows = self.budget.batch_size, [tokens.ids for _, tokens in self.reading.rows]
        length = min(_TIMED_TOKENS, len(rows[0]) // 2)
        prompts = [rows[index % len(rows)][:length] for index in range(_TIMED_ROWS * size)]
        batches = [prompts[start : start + size] for start in range(0, len(prompts), size)]

        def start(build: Any, batch: Sequence[Sequence[int]]) -> Decoding:
            return Decoding(build.engine, batch, exactly(length), routes_by_prompt=False)

        starts = {
            "gated": functools.partial(start, gated),
            "dense": functools.partial(start, dense),
        }
        seconds = time_generation(starts, batches, _TIMED_ROUNDS)
        return speedup(seconds["dense"].decode, seconds["gated"].decode)["median"]
