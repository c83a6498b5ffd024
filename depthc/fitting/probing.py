"""Finds what any point of a curve would answer on some rows, with one run for each family."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from depthc.backends.target import Target
from depthc.compiler.flops import unpriced_plan
from depthc.evaluation.running import READINGS, run_rows, work_done
from depthc.fitting.subject import Subject
from depthc.fitting.thresholds import exit_taken
from depthc.passes.pipeline import apply_policy, run_passes
from depthc.passes.watch_exits import WatchExits
from depthc.policies.curve import Family, Point
from depthc.policies.policy import Policy
from depthc.policies.rules import Exit, Retry, Rule, Weights
from depthc.runtime.rows import Row
from depthc.runtime.signature import WATCH_OUTPUT


@dataclass(frozen=True)
class Watched:
    """By the exit taken; the last entry of `logits` and `blocks` is for the model's own head."""

    logits: np.ndarray  # [exits + 1, parts, outputs]
    blocks: np.ndarray  # [exits + 1, parts]: how many have run.
    margins: np.ndarray  # [exits, parts]


class Probe:
    def __init__(self, subject: Subject, target: Target, rows: Sequence[Row]) -> None:
        self.subject = subject
        # A stage cannot watch its exits. The real build is tested afterwards.
        self.target = (
            Target(precision=target.precision.replace("16", "32")) if target.is_staged else target
        )
        self.rows = rows
        self._watched: dict[Family, Watched] = {}
        self._runs: dict[str, tuple[list[Any], np.ndarray]] = {}

    @cached_property
    def readings(self) -> Any:
        """Of the model as the user gave it."""
        plain = [watched for family, watched in self._watched.items() if not family.fixed]
        if self.target.precision != "fp32":
            return self.subject.original_readings(self.rows)
        return plain[0].logits[-1] if plain else self._alone([])[0]

    def answers(self, point: Point) -> np.ndarray:
        return self.subject.scoring.answers(self.rows, self._found(point)[0])

    def mean_blocks(self, point: Point) -> float:
        return float(self._found(point)[1].mean())

    def is_cheap(self, point: Point) -> bool:
        """Whether it is known already, or is one of many that a single run settles."""
        if _is_watchable(point.family):
            return point.family in self._watched or isinstance(point.family.exits[0], Exit)
        return _key(point.rules) in self._runs

    @torch.no_grad()
    def watch(self, family: Family) -> Watched:
        if family not in self._watched:
            retries = isinstance(family.exits[0], Retry)
            logits, blocks = (self._both_passes if retries else self._every_exit)(family)
            margins = [
                rule.gate(*map(torch.from_numpy, logits[n::-1][: getattr(rule, "history", 0) + 1]))
                for n, rule in enumerate(family.exits)
            ]
            self._watched[family] = Watched(np.stack(logits), np.array(blocks), np.stack(margins))
        return self._watched[family]

    def _found(self, point: Point) -> tuple[Any, np.ndarray]:
        """Each part's reading, and its number of blocks."""
        if not _is_watchable(point.family):
            return self._alone(point.rules)
        watched = self.watch(point.family)
        taken = exit_taken(watched.margins, np.array(point.thresholds))
        return watched.logits[taken, range(len(taken))], watched.blocks[taken, range(len(taken))]

    def _every_exit(self, family: Family) -> tuple[list[Any], list[Any]]:
        outputs, paths = self._run([*family.fixed, *family.exits])
        early = [outputs[WATCH_OUTPUT.format(index)] for index in range(len(family.exits))]
        ends = [*(rule.after for rule in family.exits), self.subject.block_count]  # type: ignore[union-attr]
        blocks = [[sum(block <= end for block in path) for path in paths] for end in ends]
        return [*early, np.asarray(outputs[READINGS])], blocks

    def _both_passes(self, family: Family) -> tuple[list[Any], list[Any]]:
        weights = [rule for rule in family.fixed if isinstance(rule, Weights)]
        (cheap, first), (full, second) = self._alone(family.fixed), self._alone(weights)
        return [np.asarray(cheap), np.asarray(full)], [first, first + second]

    def _alone(self, rules: Sequence[Rule]) -> tuple[list[Any], np.ndarray]:
        if (key := _key(rules)) not in self._runs:
            outputs, paths = self._run(rules)
            self._runs[key] = outputs[READINGS], np.array(list(map(len, paths)))
        return self._runs[key]

    def _run(self, rules: Sequence[Rule]) -> tuple[dict[str, Any], list[list[int]]]:
        subject, description = self.subject, "Testing on the holdout"
        program = run_passes(apply_policy(subject.captured, Policy(*rules)), [WatchExits()])
        # In fp32 the interpreter is the artifact, up to rounding. int8 needs the real kernels.
        if self.target.precision == "fp32":
            outputs = subject.interpret(program, self.rows, description, subject.task)
        else:
            engine = self.target.build(program).engine
            outputs = run_rows(engine, subject.encoder, self.rows, description, subject.task)
        return outputs, work_done(unpriced_plan(program), outputs, self.rows)[0]


def _is_watchable(family: Family) -> bool:
    """A token that leaves changes its neighbours' answers. A row does not."""
    return bool(family.exits) and not getattr(family.exits[0], "per_token", False)


def _key(rules: Sequence[Rule]) -> str:
    return repr([(id(getattr(r, "head", r)), getattr(r, "threshold", 0)) for r in rules])
