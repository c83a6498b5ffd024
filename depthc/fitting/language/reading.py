"""Runs held-out windows through a program or a build, beside the original."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from depthc.backends.target import Build, Target
from depthc.backends.torch import TorchEngine
from depthc.compiler.program import Program
from depthc.evaluation.language.corpus import as_requests, joined, perplexity
from depthc.evaluation.language.likelihood import Scored, Scorer
from depthc.fitting.observe import on_fitting_device
from depthc.fitting.outcome import Outcome
from depthc.fitting.split import Item
from depthc.fitting.subject import Subject
from depthc.policies.policy import Policy


@dataclass(frozen=True)
class Reading:
    subject: Subject
    rows: Sequence[Item]

    @cached_property
    def original(self) -> list[Scored]:
        return self.interpreted(self.subject.dense, "Running the original")

    def interpreted(self, program: Program, description: str) -> list[Scored]:
        with on_fitting_device(program):
            return self._score(TorchEngine(program), program, description)

    def measure(self, build: Build, policy: Policy) -> tuple[Outcome, list[Scored]]:
        scored = self._score(build.engine, build.program, "Checking the artifact")
        picks, route, blocks = (joined(scored, name) for name in ("picks", "route", "blocks"))
        outcome = Outcome(build, policy, picks, route, float(blocks.mean()), self.share(scored))
        return outcome, scored

    def share(self, scored: Sequence[Scored]) -> float:
        """Of the original's FLOPs."""
        return float(joined(scored, "flops").sum() / joined(self.original, "flops").sum())

    def quality(self, scored: Sequence[Scored]) -> dict[str, Any]:
        picks, original, tokens = joined(scored, "picks"), self.original, joined(scored, "tokens")
        return {
            "rows": len(scored),
            "tokens": len(tokens),
            "agreement": float(np.mean(picks == joined(original, "picks"))),
            "classes": [],
            "metric": "accuracy",
            "score": float(np.mean(picks == tokens)),
            "original_score": float(np.mean(joined(original, "picks") == tokens)),
            "perplexity": perplexity(scored),
            "original_perplexity": perplexity(original),
        }

    def _score(self, engine: Any, program: Program, description: str) -> list[Scored]:
        ids = [tokens.ids for _, tokens in self.rows]
        scorer = Scorer(engine, Target().plan(program), program.routes_by_prompt, None)
        return scorer(as_requests(ids, self.subject.encoder, with_prompt=False), description)
