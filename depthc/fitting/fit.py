"""Budget from end to end: propose a curve, test its points, and confirm the winner as built."""

from __future__ import annotations

import operator
from dataclasses import replace
from typing import Any

from depthc.backends.target import Build, Target
from depthc.evaluation.promise import Reference
from depthc.evaluation.scoring import truth_of
from depthc.fitting.budget import Budget
from depthc.fitting.evidence import holdout_evidence
from depthc.fitting.findings import describe, describe_curve
from depthc.fitting.judge import Judge, Verdict, estimated_gain
from depthc.fitting.outcome import Fitted, Outcome, measure
from depthc.fitting.probing import Probe
from depthc.fitting.proposal import propose
from depthc.fitting.selection import passing_prefix
from depthc.fitting.split import split_rows
from depthc.fitting.subject import Subject
from depthc.fitting.workshop import Workshop
from depthc.policies.curve import Curve
from depthc.policies.policy import Policy
from depthc.runtime.rows import Row
from depthc.runtime.staged.costs import Costs


def fit(budget: Budget, subject: Subject, target: Target) -> Fitted:
    promise, size, workshop = budget.promise, budget.batch_size, Workshop(subject, target)
    if promise.max_drop is not None:
        subject.scoring.metric_name(promise.metric)
    split = split_rows(budget, subject)
    examples, rows = map(list, zip(*split.holdout, strict=True))
    reads_labels = promise.max_drop is not None or budget.tune
    truth = truth_of(subject.task, examples) if reads_labels else None
    proposal = None
    if (curve := budget.curve) is None:
        if costs := budget.costs or _measured_costs(workshop, rows, size):
            subject = replace(subject, gate_cost=subject.gate_cost + costs.decision_in_blocks)
        proposal = propose(subject, split.fit, budget, workshop)
        curve = Curve(proposal.points, split.data_digest, split.held_out_of_data)
        split = replace(split, fit=split.fit[: proposal.rows_used])

    probe = Probe(subject, target, rows)
    probe.answers(curve.points[0])  # In fp32 this run gives the original's answers too.
    reference = Reference(
        subject.task, subject.scoring.answers(rows, probe.readings), truth, promise.metric
    )
    passed, stopped = passing_prefix(
        curve.points, lambda point: promise.failure(reference, probe.answers(point))
    )

    def test(build: Build, policy: Policy) -> Verdict:
        outcome = measure(subject, build, policy, rows)
        found = reference, outcome.answers
        quality = reference.measure(outcome.answers) | reference.intervals(outcome.answers)
        return Verdict(outcome, quality, promise.worst_loss(*found), promise.failure(*found))

    def gain(outcome: Outcome) -> float:
        if budget.costs is None:
            return workshop.gain(outcome.build, rows, size)
        feeds = workshop.feeds(rows, size)
        return estimated_gain(outcome, budget.costs, lambda engine: list(map(engine.run, feeds)))

    policies = [Policy(*point.rules) for point in passed]
    verdict = Judge(workshop, test, gain).best(policies, stopped)
    kind = "exact binomial" if promise.max_drop is None else "approximate paired bootstrap"
    findings, chosen = describe(verdict, budget, split, kind), verdict.outcome.policy
    findings["point"] = policies.index(chosen) if chosen.rules else 0
    findings["curve"] = describe_curve(curve, probe, reference, len(passed))
    findings["time_over_work"] = proposal and proposal.timed
    findings |= holdout_evidence(subject, verdict.outcome, split.holdout, reference, probe.readings)
    if workshop.has_clock:
        built_for = verdict.outcome.build.target  # fp32, if the precision alone broke the promise.
        final = workshop if built_for == target else replace(workshop, target=built_for)
        findings["latency"] = final.loads(verdict.outcome.build, rows, size)
        _time_curve(findings, curve, workshop, rows)
    return Fitted(verdict.outcome.build, Policy(*chosen.rules, curve=curve), findings)


def _time_curve(
    findings: dict[str, Any], curve: Curve, workshop: Workshop, rows: list[Row]
) -> None:
    """Each point takes a build, so only a safer and a bolder one join the dense and the chosen."""
    size, listed = findings["batch_size"], {entry["point"]: entry for entry in findings["curve"]}
    timing = min(findings["latency"], key=lambda t: abs(t["batch_size"] - size))
    dense_ms = 1e3 * timing["batch_size"] / timing["dense"]["rows_per_second"]["median"]
    gains = {findings["point"]: timing["speedup"]["median"], 0: 1.0}
    safer, bolder = (
        [n for n in listed if side(n, findings["point"])] for side in (operator.lt, operator.gt)
    )
    for point in {*safer[3 * len(safer) // 4 :][:1], *bolder[len(bolder) // 2 :][:1]} - {0}:
        gains[point] = workshop.gain(workshop.build(Policy(*curve.points[point].rules)), rows, size)
    for point, gain in gains.items():
        listed[point]["mean_ms"] = dense_ms / gain


def _measured_costs(workshop: Workshop, rows: list[Row], size: int) -> Costs | None:
    if not workshop.target.has_its_gpu:
        return None
    return Costs(**workshop.latency(workshop.dense, rows, size)["costs"])
