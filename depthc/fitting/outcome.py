"""A policy as finally built, and what that build does on the holdout."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from depthc.backends.target import Build, Target
from depthc.evaluation.running import READINGS, mean_blocks, run_rows, work_done
from depthc.fitting.subject import Subject
from depthc.passes.pipeline import apply_policy
from depthc.policies.policy import Policy
from depthc.progress import working
from depthc.runtime.rows import Row
from depthc.runtime.signature import ROUTE_OUTPUT


@dataclass(frozen=True)
class Outcome:
    build: Build
    policy: Policy
    answers: np.ndarray
    route: np.ndarray | None
    mean_blocks: float
    flops_share: float
    paths: Sequence[Sequence[int]] = ()  # Of each part of each row; none for a language model.
    flops_shares: Any = ()


@dataclass(frozen=True)
class Fitted:
    """What Budget and training hand over to be packaged."""

    build: Build
    policy: Policy
    findings: dict[str, Any]


def build_policy(subject: Subject, policy: Policy, target: Target) -> Build:
    with working("Compiling"):
        return target.build(apply_policy(subject.captured, policy))


def measure(subject: Subject, build: Build, policy: Policy, rows: Sequence[Row]) -> Outcome:
    outputs = run_rows(build.engine, subject.encoder, rows, "Checking the artifact", subject.task)
    answers = subject.scoring.answers(rows, outputs[READINGS])
    paths, flops = work_done(build.target.plan(build.program), outputs, rows)
    dense = work_done(subject.dense_plan, {}, rows)[1]
    route = outputs.get(ROUTE_OUTPUT)
    return Outcome(
        build,
        policy,
        answers,
        route,
        mean_blocks(paths),
        float(flops.sum() / dense.sum()),
        paths,
        flops / dense,
    )
