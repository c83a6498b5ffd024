"""Has the last word, from real builds: the promise must hold, and the gain must be measured."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from depthc.backends.target import Build, Target
from depthc.fitting.outcome import Outcome, build_policy
from depthc.fitting.subject import Subject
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
    subject: Subject
    target: Target
    test: Callable[[Build, Policy], Verdict]
    gain: Callable[[Build, Build], float]  # Of a gated build over the dense one.
    costs: Costs | None  # Of a device that is elsewhere. They then stand in for the clock.

    def best(self, passed: Sequence[Policy], stopped: str | None) -> Verdict:
        """`passed` runs from the safest policy to the boldest; `stopped` says why it ends there."""
        for policy in (policy for policy in reversed(passed) if policy.rules):
            verdict = self.test(self._build(policy), policy)
            # Rounding at a threshold can set the build apart from its trial by a row.
            if verdict.failure is None:
                return self._if_faster(verdict)
            stopped = verdict.failure
        why = f"with the safest gates, {stopped}" if stopped else "no gate saves any work"
        return self._dense(self._build(Policy()), why)

    def _if_faster(self, gated: Verdict) -> Verdict:
        dense = self._build(Policy())
        if (gain := self._gain(gated.outcome, dense)) >= MIN_SPEEDUP:
            return replace(gated, speedup=gain)
        why = f"the best gates that keep the promise ran at {gain:.2f}x its speed"
        return self._dense(dense, why)

    def _gain(self, gated: Outcome, dense: Build) -> float:
        engine: Any = gated.build.engine
        if self.costs is None:
            return self.gain(gated.build, dense)
        engine.calls = engine.round_trips = 0
        self.gain(gated.build, dense)  # For the number of decisions in a call of that size.
        decisions = engine.round_trips / engine.calls * self.costs.decision_in_blocks
        return 1 / (gated.flops_share + decisions / self.subject.block_count)

    def _dense(self, build: Build, why: str) -> Verdict:
        verdict, precision = self.test(build, Policy()), build.target.precision
        if verdict.failure and precision != "fp32":
            exact = build_policy(self.subject, Policy(), replace(self.target, precision="fp32"))
            return self._dense(exact, f"with every block in {precision}, {verdict.failure}")
        return replace(verdict, dense_because=why)

    def _build(self, policy: Policy) -> Build:
        return build_policy(self.subject, policy, self.target)
