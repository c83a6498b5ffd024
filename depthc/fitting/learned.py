"""What a training run gave, before it is measured."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from depthc.compiler import ops
from depthc.compiler.printer import describe
from depthc.fitting.outcome import Outcome
from depthc.fitting.recipe import Recipe
from depthc.policies.rules import Rule
from depthc.training.checkpoint import Checkpoint
from depthc.training.loop import SHUT_REMEDY, Trained, stopped


@dataclass(frozen=True)
class Learned:
    rules: list[Rule]
    recipe: Recipe  # With the method's own choices filled in.
    trained: Trained | None  # None if there was nothing to train.
    checkpoint: Checkpoint
    sets_thresholds: bool

    def check_gates(self, outcome: Outcome) -> None:
        rates = [gate["open"] for gate in gate_rates(outcome)] if self.trained else []
        if rates and min(rates) == 1:
            raise stopped(
                "The gates collapsed to all: every one is open for every held-out row, so nothing "
                "is saved.",
                "Raise the penalty or give a share of the FLOPs in its place, or train for longer.",
                self.checkpoint,
            )
        if rates and max(rates) == 0:
            cause = "The gates collapsed to nothing: every one is shut for every held-out row."
            raise stopped(cause, SHUT_REMEDY, self.checkpoint)


def gate_rates(outcome: Outcome) -> list[dict[str, Any]]:
    """For each skip or loop, the share of its optional turns that the held-out rows took."""
    controls = [op for op in outcome.build.program.body if isinstance(op, ops.Control)]
    rates = []
    route = outcome.route
    route = np.vstack(list(route)) if route is not None and route.dtype == object else route
    for op, turns in zip(controls, () if route is None else route.T, strict=True):
        least, most = (1, op.cap) if isinstance(op, ops.Loop) else (0, 1)
        if isinstance(op, ops.SpanControl) and most > least:
            share = float(turns.mean() - least) / (most - least)
            rates.append({"op": describe(op), "open": share, "varies": len(set(turns)) > 1})
    return rates
