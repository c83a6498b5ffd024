"""What Budget found, as data for report.json and as sentences for a person."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from depthc.evaluation.promise import Promise, Reference
from depthc.evaluation.report import environment
from depthc.evaluation.wording import intervals_text, quality_text
from depthc.fitting.budget import Budget
from depthc.fitting.judge import Verdict
from depthc.fitting.probing import Probe
from depthc.fitting.split import Split, roomy_holdout
from depthc.policies.curve import Curve
from depthc.policies.rules import Rule, Weights

_ROWS_TO_JUDGE_A_CLASS = 10


def describe(verdict: Verdict, budget: Budget, split: Split, test: str) -> dict[str, Any]:
    promise, outcome = budget.promise, verdict.outcome
    found = {
        "promise": asdict(promise),
        "test": test,
        **row_counts(split),
        "tuned": _is_tuned(outcome.policy.rules),
        "holdout": verdict.quality,
        "statement": str(promise),
        "worst_loss": verdict.worst_loss,
        "mean_blocks": outcome.mean_blocks,
        "flops_share": outcome.flops_share,
        "batch_size": budget.batch_size,
        "speedup": verdict.speedup,
        "dense_because": verdict.dense_because,
        "environment": environment(outcome.build.target.threads, outcome.build.engine),
        "costs": budget.costs and asdict(budget.costs),
        "provisional": outcome.build.target.is_staged and not outcome.build.target.has_its_gpu,
    }
    block_count = outcome.build.program.origin.block_count
    return found | {"summary": list(_summary(found, promise, block_count))}


def describe_curve(
    curve: Curve, probe: Probe, reference: Reference, passed: int = 0
) -> list[dict[str, Any]]:
    """On the holdout, each point that takes no long run. The first `passed` prove the promise."""
    described = []
    for index, point in ((n, p) for n, p in enumerate(curve.points) if probe.is_cheap(p)):
        measured = reference.measure(probe.answers(point))
        described.append(
            {"point": index, "mean_blocks": probe.mean_blocks(point)}
            | {name: measured[name] for name in ("agreement", "score") if name in measured}
            | {"tuned": _is_tuned(point.family.fixed), "passed": index < passed}
        )
    return described


def row_counts(split: Split) -> dict[str, int]:
    return {
        "fit_rows": len(split.fit),
        "repeated_rows": split.repeats,
        "truncated_rows": sum(tokens.truncated for _, tokens in split.fit + split.holdout),
    }


def work_text(found: dict[str, Any], block_count: int) -> str:
    blocks, flops = found["mean_blocks"], found["flops_share"]
    unit = "token" if "tokens" in found["holdout"] else "row"
    visits = (
        f"{blocks:.2f} of {block_count} blocks" if blocks <= block_count else f"{blocks:.2f} blocks"
    )
    return f"A {unit} runs {visits} and {flops:.0%} of the FLOPs"


def data_notes(found: dict[str, Any]) -> Iterator[str]:
    if found["repeated_rows"]:
        yield f"{found['repeated_rows']:,} repeated rows were counted once."
    if found["truncated_rows"]:
        yield f"{found['truncated_rows']:,} texts were cut to the model's limit."


def _is_tuned(rules: Sequence[Rule]) -> bool:
    return any(isinstance(rule, Weights) for rule in rules)


def _summary(found: dict[str, Any], promise: Promise, block_count: int) -> Iterator[str]:
    if found["dense_because"]:
        yield f"This is the dense model, because {found['dense_because']}."
    else:
        costs = found["costs"]
        basis = f"estimated from costs of {costs['engine']}" if costs else "in a short timing"
        yield (
            f"{work_text(found, block_count)}: {found['speedup']:.2f}x the dense speed at "
            f"batch {found['batch_size']}, {basis}."
        )
    if found["provisional"]:
        yield (
            "This is provisional: the target's GPU was not at hand, so ONNX Runtime ran the stages "
            "on a CPU. A bundle verifies them on the device, and measures costs to fit with."
        )
    if found["tuned"]:
        yield "The blocks' weights are tuned copies of the original's."
    yield f"Promise: {promise} ({found['test']} test). It covers inputs like the holdout."
    yield from (_token_evidence if "tokens" in found["holdout"] else _row_evidence)(found, promise)
    yield from data_notes(found)


def _token_evidence(found: dict[str, Any], _: Promise) -> Iterator[str]:
    holdout = found["holdout"]
    yield "It is about each next token: a generated text parts from the original's at one change."
    yield f"On {holdout['tokens']:,} held-out tokens: {quality_text(holdout)}."


def _row_evidence(found: dict[str, Any], promise: Promise) -> Iterator[str]:
    holdout = found["holdout"]
    fitted = f"Fitted on {found['fit_rows']:,} rows" if found["fit_rows"] else "Fitted earlier"
    yield f"{fitted}. On {holdout['rows']:,} others: {quality_text(holdout)}."
    yield intervals_text(holdout)
    if holdout["rows"] < 0.9 * roomy_holdout(promise) and promise.confidence > 0.5:
        yield (
            f"A holdout this small proves the promise only if very few answers change. About "
            f"{roomy_holdout(promise):,} rows would leave more room for speed."
        )
    scarce = [c["label"] for c in holdout["classes"] if c["rows"] < _ROWS_TO_JUDGE_A_CLASS]
    if scarce:
        yield f"Too few held-out rows to judge {len(scarce)} of the classes, such as {scarce[0]!r}."
