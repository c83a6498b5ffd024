"""What Budget found, as data for report.json and as sentences for a person."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from depthc.backends.target import Build
from depthc.evaluation.promise import Promise, Reference
from depthc.evaluation.report import environment
from depthc.fitting.budget import Budget
from depthc.fitting.split import Split, roomy_holdout
from depthc.policies.policy import Policy

_ROWS_TO_JUDGE_A_CLASS = 10


@dataclass(frozen=True)
class Outcome:
    """A build, and how it did on the holdout."""

    build: Build
    policy: Policy
    answers: np.ndarray
    mean_blocks: float
    flops_share: float
    speedup: float | None = None
    dense_because: str | None = None


def describe(
    outcome: Outcome, budget: Budget, split: Split, reference: Reference
) -> dict[str, Any]:
    promise = budget.promise
    found = {
        "promise": asdict(promise),
        "test": "exact binomial" if promise.max_drop is None else "approximate paired bootstrap",
        "fit_rows": len(split.fit),
        "repeated_rows": split.repeats,
        "truncated_rows": sum(tokens.truncated for _, tokens in split.fit + split.holdout),
        "holdout": reference.measure(outcome.answers),
        "worst_loss": promise.worst_loss(reference, outcome.answers),
        "mean_blocks": outcome.mean_blocks,
        "flops_share": outcome.flops_share,
        "batch_size": budget.batch_size,
        "speedup": outcome.speedup,
        "dense_because": outcome.dense_because,
        "environment": environment(outcome.build.target.threads),
    }
    block_count = outcome.build.program.origin.block_count
    return found | {"summary": list(_summary(found, promise, block_count))}


def _summary(found: dict[str, Any], promise: Promise, block_count: int) -> Iterator[str]:
    holdout = found["holdout"]
    if found["dense_because"]:
        yield f"This is the dense model, because {found['dense_because']}."
    else:
        yield (
            f"A row runs {found['mean_blocks']:.2f} of {block_count} blocks and "
            f"{found['flops_share']:.0%} of the FLOPs: {found['speedup']:.2f}x the dense speed at "
            f"batch {found['batch_size']}, in a short timing."
        )
    yield f"Promise: {promise} ({found['test']} test). It covers inputs like the holdout."
    measured = f"{holdout['agreement']:.2%} agreement"
    if "metric" in holdout:
        measured += f", {holdout['metric']} {holdout['score']:.2%}"
        measured += f" against the original's {holdout['original_score']:.2%}"
    yield f"Fitted on {found['fit_rows']:,} rows. On {holdout['rows']:,} others: {measured}."
    if holdout["rows"] < 0.9 * roomy_holdout(promise) and promise.confidence > 0.5:
        yield (
            f"A holdout this small proves the promise only if very few answers change. About "
            f"{roomy_holdout(promise):,} rows would leave more room for speed."
        )
    scarce = [c["label"] for c in holdout["classes"] if c["rows"] < _ROWS_TO_JUDGE_A_CLASS]
    if scarce:
        yield f"Too few held-out rows to judge {len(scarce)} of the classes, such as {scarce[:5]}."
    if found["repeated_rows"]:
        yield f"{found['repeated_rows']:,} repeated rows were counted once."
    if found["truncated_rows"]:
        yield f"{found['truncated_rows']:,} texts were cut to the model's limit."
