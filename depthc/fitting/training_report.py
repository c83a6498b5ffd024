"""What a training run gave, as data for report.json and as sentences for a person."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from depthc.evaluation.report import environment
from depthc.evaluation.wording import quality_text
from depthc.fitting.findings import data_notes, row_counts, work_text
from depthc.fitting.learned import Learned, gate_rates
from depthc.fitting.outcome import Outcome
from depthc.fitting.split import Split
from depthc.policies.rules import modules_of


def describe_training(
    outcome: Outcome, quality: dict[str, Any], learned: Learned, split: Split
) -> dict[str, Any]:
    modules = [module for rule in outcome.policy.rules for module in modules_of(rule)]
    found = {
        "recipe": asdict(learned.recipe),
        "run": learned.trained and asdict(learned.trained),
        **row_counts(split),
        "added_parameters": sum(weight.numel() for m in modules for weight in m.parameters()),
        "holdout": quality,
        "mean_blocks": outcome.mean_blocks,
        "flops_share": outcome.flops_share,
        "gates": gate_rates(outcome),
        "environment": environment(outcome.build.target.threads),
    }
    return found | {"summary": list(_summary(found, outcome.build.program.origin.block_count))}


def _summary(found: dict[str, Any], block_count: int) -> Iterator[str]:
    recipe, run = found["recipe"], found["run"]
    if run is None:
        yield f"Applied {recipe['method']!r}, with no training."
    else:
        yield (
            f"Trained {recipe['method']!r} with a {recipe['backbone']} backbone on "
            f"{found['fit_rows']:,} rows: {run['steps']:,} steps, {run['seconds']:,.0f} s, "
            f"{found['added_parameters']:,} added parameters."
        )
    yield f"{work_text(found, block_count)}."
    yield f"On {found['holdout']['rows']:,} held-out rows: {quality_text(found['holdout'])}."
    if fixed := sum(not gate["varies"] for gate in found["gates"]):
        yield f"{fixed} of the {len(found['gates'])} gates decided alike for every held-out row."
    yield "Training promises neither quality nor speed. depthc bench measures both."
    yield from data_notes(found)
