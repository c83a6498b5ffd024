"""Budget from end to end: propose a curve, test its points, and confirm the winner as built."""

from __future__ import annotations

from dataclasses import dataclass, replace

from depthc.backends.target import Target
from depthc.evaluation.labels import has_labels, read_labels
from depthc.evaluation.metrics import choose_metric
from depthc.evaluation.promise import Reference
from depthc.evaluation.running import sample_rows, time_rows
from depthc.fitting.budget import Budget
from depthc.fitting.findings import describe, describe_curve
from depthc.fitting.outcome import Fitted, Outcome, build_policy, measure
from depthc.fitting.probing import Probe
from depthc.fitting.proposal import propose
from depthc.fitting.selection import passing_prefix
from depthc.fitting.split import split_rows
from depthc.fitting.subject import Subject
from depthc.policies.curve import Curve
from depthc.policies.policy import Policy
from depthc.runtime.text import Tokens
from depthc.runtime.timer import speedup

# A smaller measured gain is within the noise of timing, and not worth a changed answer.
MIN_SPEEDUP = 1.03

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
        proposal = propose(subject, split.fit, budget)
        curve = Curve(proposal.points, split.data_digest, split.held_out_of_data)
        split = replace(split, fit=split.fit[: proposal.rows_used])
    probe = Probe(subject, target, rows)
    answers = [task.decide(probe.logits(point)) for point in curve.points]
    reference = Reference(task, task.decide(probe.original), truth, promise.metric)
    passed, stopped = passing_prefix(range(len(answers)), answers.__getitem__, promise, reference)
    policies = [Policy(*curve.points[index].rules) for index in passed]
    outcome = _Judge(budget, subject, rows, reference).best(policies, stopped, target)

    findings = describe(outcome, budget, split, reference)
    findings["point"] = policies.index(outcome.policy) if outcome.policy.rules else 0
    findings["curve"] = describe_curve(curve, probe, reference, len(passed))
    return Fitted(outcome.build, Policy(*outcome.policy.rules, curve=curve), findings)


@dataclass(frozen=True)
class _Judge:
    """Has the last word, from real builds: the promise must hold, and the gain must be measured."""

    budget: Budget
    subject: Subject
    rows: list[Tokens]
    reference: Reference

    def best(self, passed: list[Policy], stopped: str | None, target: Target) -> Outcome:
        """`passed` runs from dense to the boldest policy; `stopped` says why it ends there."""
        for policy in reversed(passed):
            outcome = self._run(policy, target)
            # Rounding at a threshold can set the build apart from the probe by a row.
            if failure := self.budget.promise.failure(self.reference, outcome.answers):
                stopped = failure
            elif not policy.rules:
                why = f"with the safest gates, {stopped}" if stopped else "no gate saves any work"
                return replace(outcome, dense_because=why)
            else:
                return self._if_faster(outcome, target)
        return self._dense_fp32(target, f"with every block in {target.precision}, {stopped}")

    def _if_faster(self, gated: Outcome, target: Target) -> Outcome:
        size = self.budget.batch_size
        dense = build_policy(self.subject, Policy(), target)
        rows = sample_rows(self.rows, max(_TIMED_ROWS, 4 * size), size)
        engines = {"gated": gated.build.engine, "dense": dense.engine}
        seconds = time_rows(engines, self.subject.encoder, rows, size, _TIMED_ROUNDS)
        gain = speedup(seconds["dense"], seconds["gated"])["median"]
        if gain >= MIN_SPEEDUP:
            return replace(gated, speedup=gain)
        why = f"the best gates that keep the promise ran at {gain:.2f}x its speed at batch {size}"
        outcome = measure(self.subject, dense, Policy(), self.rows)
        if self.budget.promise.failure(self.reference, outcome.answers):
            return self._dense_fp32(target, why)
        return replace(outcome, dense_because=why)

    def _dense_fp32(self, target: Target, why: str) -> Outcome:
        return replace(self._run(Policy(), replace(target, precision="fp32")), dense_because=why)

    def _run(self, policy: Policy, target: Target) -> Outcome:
        return measure(self.subject, build_policy(self.subject, policy, target), policy, self.rows)
