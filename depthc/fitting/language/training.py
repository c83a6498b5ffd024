"""`train` for a language model: it learns each next token, and its gates decide for each token."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from depthc.backends.target import Target
from depthc.compiler.program import Program
from depthc.errors import TrainingError
from depthc.evaluation.data import Example
from depthc.fitting.damage import least_needed
from depthc.fitting.language.reading import Reading
from depthc.fitting.language.texts import WINDOW, split_text
from depthc.fitting.outcome import Fitted, build_policy
from depthc.fitting.presets import Preset
from depthc.fitting.recipe import Recipe
from depthc.fitting.subject import Subject, step_flops
from depthc.fitting.train import Training
from depthc.fitting.training_report import describe_training
from depthc.policies.policy import Policy
from depthc.policies.rules import Chain, Exit, Loop, Rule, Skip
from depthc.runtime.text import Tokens
from depthc.training.checkpoint import Checkpoints
from depthc.training.learner import Gating, LanguageLearner, Learner
from depthc.training.lessons import Lessons
from depthc.training.objective import Objective

_DEFAULTS = {"epochs": 1, "batch_size": 4, "window": WINDOW, "warmup": 0}
_DEFAULT_FLOPS = 0.8

_BORDER = 2  # This many blocks on either side of what the share allows get a gate.


@dataclass(frozen=True)
class LanguageTraining(Training):
    drops_blocks: bool = True  # If not, opening every gate gives the dense model back.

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
        for rule in given.rules if given else ():
            if isinstance(rule, Exit) or (isinstance(rule, Skip | Loop) and not rule.per_token):
                raise TrainingError(
                    "In a language model, train takes skips and loops with per_token=True. For "
                    "an exit, put a Skip on the blocks after it."
                )
        recipe = language_recipe(**settings)
        split = split_text(data, holdout, subject.encoder, recipe.window or WINDOW)
        return cls(subject, split, recipe, given, checkpoints)

    def run(self, target: Target) -> Fitted:
        learned, reading = self.learn(), Reading(self.subject, self.split.holdout)
        policy = Policy(*learned.rules)
        outcome, scored = reading.measure(build_policy(self.subject, policy, target), policy)
        learned.check_gates(outcome)
        findings = describe_training(outcome, reading.quality(scored), learned, self.split)
        return Fitted(outcome.build, policy, findings)

    def _learner(self, program: Program, lessons: Lessons, gating: Gating | None) -> Learner:
        return LanguageLearner(program, lessons, Objective(self.subject.task), gating)

    def _preset(self) -> Preset:
        preset = super()._preset()
        if self.recipe.backbone is None and preset.backbone == "full":
            preset = replace(preset, backbone="lora")
        if self.given is None and self.recipe.method == "gates":
            rules = self._starting_as_a_chain(preset.rules)
            preset = replace(preset, rules=rules, fitted_gates=True)
        return preset

    @torch.no_grad()
    def _starting_as_a_chain(self, skips: Sequence[Any]) -> list[Rule]:
        """The least needed blocks start shut, and those near the border can go either way.

        From all open, straight-through gradients push each shut gate open and each open one shut,
        until tokens skip at random. That is far worse than any chain.
        """
        plan = self.subject.dense_plan
        flops = step_flops(plan, self._rows)
        saving = (flops[1:-1].mean() - plan[1].keys_cost) / flops.sum()
        shut = (1 - (self.recipe.flops or _DEFAULT_FLOPS)) / saving
        # A gate far from the border would never open, and its block would still make keys.
        dropped = max(0, math.floor(shut) - _BORDER) * self.drops_blocks
        shut -= dropped * plan[1].keys_cost / flops.sum() / saving
        order = list(
            itertools.islice(least_needed(self.subject, self._rows), math.ceil(shut) + _BORDER)
        )
        for rank, block in enumerate(order):
            skips[block].gate.score.bias.fill_(rank + 0.5 - shut)
        chain = Chain(sorted(set(range(len(skips))).difference(order[:dropped])))
        return [chain] * (dropped > 0) + [skips[block] for block in sorted(order[dropped:])]

    def _lessons(self) -> Lessons:
        rows = [Tokens(row.ids[:-1], row.type_ids[:-1]) for row in self._rows]
        targets = nn.utils.rnn.pad_sequence(self._next_tokens(), batch_first=True)
        return Lessons(self.subject.encoder, rows, targets)

    def _next_tokens(self) -> list[Tensor]:
        return [torch.tensor(row.ids[1:]) for row in self._rows]


class Imitation(LanguageTraining):
    """Learns what the original would write next, in place of what the text has."""

    def _next_tokens(self) -> list[Tensor]:
        wanted = super()._next_tokens()
        for own, scored in zip(wanted, Reading(self.subject, self.split.fit).original, strict=True):
            own[-len(scored.picks) :] = torch.from_numpy(scored.picks)
        return wanted


def language_recipe(**settings: Any) -> Recipe:
    aim = {} if settings.get("penalty") is not None else {"flops": _DEFAULT_FLOPS}
    return Recipe.of(_DEFAULTS | aim | settings)
