"""Budget from end to end: propose a curve, test its points, and confirm the winner as built."""

from __future__ import annotations

import functools
from dataclasses import replace

from depthc.backends.target import Build, Target
from depthc.evaluation.labels import has_labels, read_labels
from depthc.evaluation.metrics import choose_metric
from depthc.evaluation.promise import Reference
from depthc.evaluation.running import in_arrival_order, sample_rows, time_rows
from depthc.fitting.budget import Budget
from depthc.fitting.findings import describe, describe_curve
from depthc.fitting.judge import Judge, Verdict
from depthc.fitting.outcome import Fitted, build_policy, measure
from depthc.fitting.probing import Probe
from depthc.fitting.proposal import propose
from depthc.fitting.selection import passing_prefix
from depthc.fitting.split import split_rows
from depthc.fitting.subject import Subject
from depthc.policies.curve import Curve
from depthc.policies.policy import Policy
from depthc.runtime.staged.costs import Costs
from depthc.runtime.text import Tokens
from depthc.runtime.timer import speedup
from depthc.runtime.timing import latency

_TIMED_ROWS = 64
_TIMED_ROUNDS = 2


def fit(budget: Budget, subject: Subject, target: Target) -> Fitted:
    promise, task = budget.promise, subject.task
    choose_metric(task, promise.metric)
    split = split_rows(budget, subject.encoder)
    examples, rows = map(list, zip(*split.holdout, strict=True))
    reads_labels = promise.max_drop is not None or (budget.tune and has_labels(examples))
    truth = read_labels(examples, task) if reads_labels else None

    if (curve := budget.curve) is None:
        if costs := budget.costs or _measured_costs(subject, target, rows, budget.batch_size):
            subject = replace(subject, gate_cost=subject.gate_cost + costs.decision_in_blocks)
        proposal = propose(subject, split.fit, budget)
        curve = Curve(proposal.points, split.data_digest, split.held_out_of_data)
        split = replace(split, fit=split.fit[: proposal.rows_used])
    probe = Probe(subject, target, rows)
    answers = [task.decide(probe.logits(point)) for point in curve.points]
    reference = Reference(task, task.decide(probe.original), truth, promise.metric)
    passed, stopped = passing_prefix(
        range(len(answers)), lambda index: promise.failure(reference, answers[index])
    )

    def test(build: Build, policy: Policy) -> Verdict:
        outcome = measure(subject, build, policy, rows)
        found = reference, outcome.answers
        quality = reference.measure(outcome.answers)
        return Verdict(outcome, quality, promise.worst_loss(*found), promise.failure(*found))

    policies = [Policy(*curve.points[index].rules) for index in passed]
    gain = functools.partial(_gain, subject, rows, budget.batch_size)
    verdict = Judge(subject, target, test, gain, budget.costs).best(policies, stopped)

    kind = "exact binomial" if promise.max_drop is None else "approximate paired bootstrap"
    findings, chosen = describe(verdict, budget, split, kind), verdict.outcome.policy
    findings["point"] = policies.index(chosen) if chosen.rules else 0
    findings["curve"] = describe_curve(curve, probe, reference, len(passed))
    return Fitted(verdict.outcome.build, Policy(*chosen.rules, curve=curve), findings)


def _measured_costs(
    subject: Subject, target: Target, rows: list[Tokens], size: int
) -> Costs | None:
    if not target.has_its_gpu:
        return None
    engines = {"compiled": build_policy(subject, Policy(), target).engine}
    feeds = in_arrival_order(subject.encoder, sample_rows(rows, _TIMED_ROWS, size), size)
    return Costs(
        **latency(engines, feeds, _TIMED_ROUNDS, {"compiled": subject.block_count})["costs"]
    )


def _gain(subject: Subject, rows: list[Tokens], size: int, gated: Build, dense: Build) -> float:
    rows = sample_rows(rows, max(_TIMED_ROWS, 4 * size), size)
    engines = {"gated": gated.engine, "dense": dense.engine}
    if gated.target.device != "cpu":  # So that every shape has its graph.
        time_rows(engines, subject.encoder, rows, size, 1)
    seconds = time_rows(engines, subject.encoder, rows, size, _TIMED_ROUNDS)
    return speedup(seconds["dense"], seconds["gated"])["median"]
