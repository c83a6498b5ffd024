"""Measures a compiled language model beside the dense one."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from depthc.errors import ArtifactError
from depthc.evaluation.bench import Load
from depthc.evaluation.language.corpus import perplexity
from depthc.evaluation.language.likelihood import Ids
from depthc.evaluation.language.promise import verdict
from depthc.evaluation.language.tasks import Result, Task, scorer
from depthc.evaluation.language.timing import decoding_costs, time_generation
from depthc.evaluation.promise import Promise
from depthc.evaluation.report import environment
from depthc.runtime.generation import Decoding, exactly
from depthc.runtime.language import LanguageModel
from depthc.runtime.model import CompiledModel
from depthc.runtime.staged.dispatcher import Dispatcher
from depthc.runtime.timer import speedup, with_spread

_PROMPT_TOKENS, _NEW_TOKENS = 128, 64
_PHRASE = 4  # In tokens.


class LanguageBench:
    def __init__(self, fast: LanguageModel, task: Task, load: Load) -> None:
        self.fast, self.task, self.load = fast, task, load
        context = fast.manifest.signature.max_length or 4 * _PROMPT_TOKENS
        self.new = min(_NEW_TOKENS, context // 4)
        longest = min(_PROMPT_TOKENS, context - self.new)
        self.prompts = [ids[:longest] for ids in task.prompts(fast)[: load.timed_rows]]

    def against(self, dense: CompiledModel, original: CompiledModel) -> dict[str, Any]:
        """`dense` is the model to beat. `original` gives the answers to agree with."""
        if not (isinstance(dense, LanguageModel) and isinstance(original, LanguageModel)) or (
            dense.language.vocabulary != self.fast.language.vocabulary
        ):
            raise ArtifactError("The baseline is not a language model with this vocabulary.")
        models = {"compiled": self.fast, "dense": dense}
        results = {name: self.task.run(model) for name, model in models.items()}
        expected = results["dense"] if original is dense else self.task.run(original)
        return {
            "task": type(self.task).__name__,
            "precision": {name: model.manifest.precision for name, model in models.items()},
            "work": {
                name: {"mean_blocks": found.mean_blocks, "mean_flops": found.mean_flops}
                for name, found in results.items()
            },
            "ideal_speedup": results["dense"].mean_flops / results["compiled"].mean_flops,
            "quality": {
                name: found.figures
                | {"agreement": float(np.mean(found.answers == expected.answers))}
                for name, found in results.items()
            },
            "promise": self._promise(results["compiled"], expected),
            "generated": {name: self._writing(model, original) for name, model in models.items()},
            "latency": [self._latency(models, results, size) for size in self.load.batch_sizes],
            "environment": environment(self.load.threads, self.fast.engine),
        }

    def _promise(self, found: Result, expected: Result) -> dict[str, str] | None:
        """It is about running text, so questions cannot test it."""
        if "budget" not in self.fast.report or not found.windows:
            return None
        promise = Promise(**self.fast.report["budget"]["promise"])
        return {
            "statement": str(promise),
            "verdict": verdict(promise, found.windows, expected.windows),
        }

    def _decoding(self, model: LanguageModel, prompts: Sequence[Ids]) -> Decoding:
        return model.decoding(prompts, exactly(self.new))

    def _writing(self, model: LanguageModel, judge: LanguageModel) -> dict[str, float]:
        """A model can pick among choices after it has lost the power to write, so it must write."""
        written = [row.tokens for row in self._decoding(model, self.prompts).finish()]
        phrases = [
            [tuple(t[i : i + _PHRASE]) for i in range(len(t) - _PHRASE + 1)] for t in written
        ]
        judged = scorer(judge)(list(zip(self.prompts, written, strict=True)), "Judging the text")
        return {
            "repetition": 1 - sum(len(set(p)) for p in phrases) / max(1, sum(map(len, phrases))),
            "perplexity_under_original": perplexity(judged),
        }

    def _latency(
        self, models: dict[str, LanguageModel], results: dict[str, Any], size: int
    ) -> dict[str, Any]:
        prompts = self.prompts
        batches = [prompts[start : start + size] for start in range(0, len(prompts), size)]
        starts = {name: functools.partial(self._decoding, model) for name, model in models.items()}
        seconds = time_generation(starts, batches, self.load.rounds)
        found: dict[str, Any] = {"batch_size": len(batches[0]), "rows": len(prompts)}
        tokens = {"prefill": sum(map(len, prompts)), "decode": len(prompts) * (self.new - 1)}
        for phase, count in tokens.items():
            times = {name: getattr(taken, phase) for name, taken in seconds.items()}
            found[phase] = {name: with_spread(count / t.sum(axis=1)) for name, t in times.items()}
            found[phase]["speedup"] = speedup(times["dense"], times["compiled"])
        if isinstance(self.fast.engine, Dispatcher):
            engines = {name: model.engine for name, model in models.items()}
            blocks = {name: own.mean_blocks for name, own in results.items()}
            by_prompt = self.fast.language.routes_by_prompt
            start = functools.partial(
                Decoding, options=exactly(self.new), routes_by_prompt=by_prompt
            )
            found["costs"] = asdict(decoding_costs(engines, batches[:1], start, blocks))
        return found
