"""Has the last word, from real builds: the promise must hold, and the gain must be measured."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from depthc.backends.target import Build
from depthc.fitting.outcome import Outcome
from depthc.fitting.workshop import Workshop
from depthc.policies.policy import Policy
from depthc.runtime.staged.costs import Costs

# A smaller measured gain is within the noise of timing, and not worth a changed answer.
MIN_SPEEDUP = 1.03


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    quality: dict[str, Any]  # On the holdout.
    worst_loss: float
    failure: str | None  # Why the promise is not proved.
    speedup: float | None = None
    dense_because: str | None = None


@dataclass(frozen=True)
class Judge:
    workshop: Workshop
    test: Callable[[Build, Policy], Verdict]
    gain: Callable[[Outcome], float]  # Over the dense model.

    def best(self, passed: Sequence[Policy], stopped: str | None) -> Verdict:
        """`passed` runs from the safest policy to the boldest; `stopped` says why it ends there."""
        for policy in (policy for policy in reversed(passed) if policy.rules):
            verdict = self.test(self.workshop.build(policy), policy)
            # Rounding at a threshold can set the build apart from its trial by a row.
            if verdict.failure is None:
                if (gain := self.gain(verdict.outcome)) >= MIN_SPEEDUP:
                    return replace(verdict, speedup=gain)
                why = f"the best gates that keep the promise ran at {gain:.2f}x its speed"
                return self._dense(self.workshop.dense, why)
            stopped = verdict.failure
        why = f"with the safest gates, {stopped}" if stopped else "no gate saves any work"
        return self._dense(self.workshop.dense, why)

    def _dense(self, build: Build, why: str) -> Verdict:
        verdict, precision = self.test(build, Policy()), build.target.precision
        if verdict.failure and precision != "fp32":
            exact = replace(self.workshop, target=replace(build.target, precision="fp32")).dense
            return self._dense(exact, f"with every block in {precision}, {verdict.failure}")
        return replace(verdict, dense_because=why)


def estimated_gain(outcome: Outcome, costs: Costs, run: Callable[[Any], object]) -> float:
    """For a device that is elsewhere. `run` gives the engine calls of the usual size."""
    engine: Any = outcome.build.engine
    engine.calls = engine.round_trips = 0
    run(engine)
    decisions = engine.round_trips / engine.calls * costs.decision_in_blocks
    return 1 / (outcome.flops_share + decisions / outcome.build.program.origin.block_count)
