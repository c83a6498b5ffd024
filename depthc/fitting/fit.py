"""Budget from end to end: propose candidates, test them, and confirm the winner as built."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from depthc.backends.target import Build, Target
from depthc.compiler.graphs import dims
from depthc.compiler.program import Program
from depthc.errors import PolicyError
from depthc.evaluation.labels import read_labels
from depthc.evaluation.promise import Reference
from depthc.evaluation.running import mean_blocks, run_rows, sample_rows, time_rows, work_done
from depthc.fitting.budget import Budget
from depthc.fitting.findings import Outcome, describe
from depthc.fitting.probing import Probe
from depthc.fitting.proposal import propose
from depthc.fitting.selection import passing_prefix
from depthc.fitting.split import split_rows
from depthc.passes.pipeline import apply_policy
from depthc.policies.policy import Policy
from depthc.progress import working
from depthc.runtime.classifier import Classifier
from depthc.runtime.text import TextEncoder, Tokens
from depthc.runtime.timer import speedup

# A smaller measured gain is within the noise of timing, and not worth a changed answer.
MIN_SPEEDUP = 1.03

_TIMED_ROWS = 64
_TIMED_ROUNDS = 2


@dataclass(frozen=True)
class Fitted:
    build: Build
    policy: Policy
    findings: dict[str, Any]


def fit(
    budget: Budget,
    captured: Program,
    encoder: TextEncoder | None,
    classifier: Classifier | None,
    target: Target,
) -> Fitted:
    encoder, classifier = _text_classifier(captured, encoder, classifier)
    promise, split = budget.promise, split_rows(budget, encoder)
    examples, rows = map(list, zip(*split.holdout, strict=True))
    truth = None if promise.max_drop is None else read_labels(examples, classifier)

    proposal = propose(captured, encoder, classifier, split.fit, promise)
    split = replace(split, fit=split.fit[: proposal.rows_used])
    probe = Probe(captured, proposal.candidates[0].family, target, encoder, rows)
    reference = Reference(classifier, classifier.decide(probe.original), truth)
    passed, stopped = passing_prefix(
        proposal.candidates, lambda c: classifier.decide(probe.logits(c)), promise, reference
    )
    judge = _Judge(budget, captured, encoder, rows, reference)
    outcome = judge.best([candidate.policy for candidate in passed], stopped, target)
    findings = describe(outcome, budget, split, reference)
    return Fitted(outcome.build, outcome.policy, findings)


def _text_classifier(
    program: Program, encoder: TextEncoder | None, classifier: Classifier | None
) -> tuple[TextEncoder, Classifier]:
    if classifier is None or len(dims(program.embed.piece.stream)) != 3:
        raise PolicyError(
            "Budget fits transformer classifiers, whose one output is [rows, classes]; this "
            f"model gives {program.signature.outputs}. A Chain or your own gates suit any model."
        )
    if encoder is None:
        raise PolicyError(
            "Budget reads text, so it needs the model's tokenizer (pass processor=), and a model "
            "whose inputs are among input_ids, attention_mask and token_type_ids."
        )
    return encoder, classifier


@dataclass(frozen=True)
class _Judge:
    """Has the last word, from real builds: the promise must hold, and the gain must be measured."""

    budget: Budget
    captured: Program
    encoder: TextEncoder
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
        dense = self._build(Policy(), target)
        rows = sample_rows(self.rows, max(_TIMED_ROWS, 4 * size), size)
        engines = {"gated": gated.build.engine, "dense": dense.engine}
        seconds = time_rows(engines, self.encoder, rows, size, _TIMED_ROUNDS)
        gain = speedup(seconds["dense"], seconds["gated"])["median"]
        if gain >= MIN_SPEEDUP:
            return replace(gated, speedup=gain)
        why = f"the best gates that keep the promise ran at {gain:.2f}x its speed at batch {size}"
        outcome = self._measure(dense, Policy())
        if self.budget.promise.failure(self.reference, outcome.answers):
            return self._dense_fp32(target, why)
        return replace(outcome, dense_because=why)

    def _dense_fp32(self, target: Target, why: str) -> Outcome:
        return replace(self._run(Policy(), replace(target, precision="fp32")), dense_because=why)

    def _run(self, policy: Policy, target: Target) -> Outcome:
        return self._measure(self._build(policy, target), policy)

    def _build(self, policy: Policy, target: Target) -> Build:
        with working("Compiling"):
            return target.build(apply_policy(self.captured, policy))

    def _measure(self, build: Build, policy: Policy) -> Outcome:
        outputs = run_rows(build.engine, self.encoder, self.rows, "Checking the artifact")
        answers = self.reference.classifier.decide(outputs[self.captured.signature.outputs[0]])
        paths, flops = work_done(build.target.plan(build.program), outputs, self.rows)
        dense_plan = build.target.plan(apply_policy(self.captured, Policy()))
        share = flops.sum() / work_done(dense_plan, {}, self.rows)[1].sum()
        return Outcome(build, policy, answers, mean_blocks(paths), float(share))
