"""Classifiers and regressors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from depthc.compiler.state import State
from depthc.evaluation.data import Example
from depthc.evaluation.running import mean_blocks, run_rows, work_done
from depthc.evaluation.scoring import truth_of
from depthc.evaluation.scoring.rows import REGRESSION_TOLERANCE
from depthc.fitting.subject import Subject
from depthc.runtime.model import CompiledModel
from depthc.runtime.tasks import Regressor
from depthc.searching.prefixes import Visit
from depthc.searching.problems.problem import Answer, Batch, Problem, Walk


class RowProblem(Problem):
    """An answer is a list of classes, or a number."""

    def __init__(self, subject: Subject, examples: Sequence[Example]) -> None:
        self.subject, task = subject, subject.task
        self.prompts = subject.encode(examples)  # type: ignore[assignment]
        self.levels = [None] * len(examples)
        self.keys = None if (truth := truth_of(task, examples)) is None else self.values(truth)
        self.has_confidence = not isinstance(task, Regressor)
        if isinstance(task, Regressor):
            spread = np.std(self.keys or subject.original_readings(self.prompts))
            self.tolerance = REGRESSION_TOLERANCE * float(spread)

    def values(self, decided: np.ndarray) -> list[Any]:
        if isinstance(self.subject.task, Regressor):
            return decided[:, 0].tolist()
        return [np.flatnonzero(row).tolist() for row in decided]

    def match(self, first: Any, second: Any) -> float:
        is_number = isinstance(first, float)
        return float(abs(first - second) <= self.tolerance if is_number else first == second)

    def batch(self, rows: Sequence[int], cost: Counter[str]) -> Batch:
        return _Rows(self, rows, cost)

    def served(self, model: CompiledModel, rows: Sequence[int]) -> tuple[list[Any], float]:
        subject, prompts = self.subject, [self.prompts[row] for row in rows]
        outputs = run_rows(model.engine, subject.encoder, prompts, "Checking the artifact")
        paths, _ = work_done(model.manifest.plan, outputs, prompts)
        return self.values(subject.task.decide(outputs[subject.output])), mean_blocks(paths)


class _Rows(Batch):
    def __init__(self, problem: RowProblem, rows: Sequence[int], cost: Counter[str]) -> None:
        self.problem, self.rows, subject = problem, rows, problem.subject
        self.program, self.plan = subject.plain, subject.plain_plan
        self.blocks, self.cost = self.program.body, cost
        prompts = [problem.prompts[row] for row in rows]
        self.state = self.program.embed(self.program.tensors(subject.encoder.feed(prompts)))
        self.starts = [h[: len(p.ids)] for h, p in zip(self.state.hidden, prompts, strict=True)]

    def block(self, index: int, walks: Sequence[Walk]) -> list[Visit]:
        after = self.blocks[index](self._entering(1 + index, walks)).hidden
        return [(hidden[: len(walk.hidden)],) for hidden, walk in zip(after, walks, strict=True)]

    def answers(
        self, walks: Sequence[Walk], rng: np.random.Generator | None
    ) -> Iterator[list[Answer]]:
        task = self.problem.subject.task
        logits = self._entering(-1, walks).call(self.program.head.piece)[0].cpu().numpy()
        while True:
            decided, sure = task.decide(logits), np.ones(len(logits))
            if not isinstance(task, Regressor):
                if rng is not None:  # Deciding on logits with this noise draws from their scores.
                    noise = rng.logistic if task.multi_label else rng.gumbel
                    decided = task.decide(logits + noise(size=logits.shape))
                scores = task.scores(logits)
                sure = np.where(decided, scores, 1 - scores * task.multi_label).prod(1)
            yield list(map(Answer.of, self.problem.values(decided), sure))

    def _entering(self, step: int, walks: Sequence[Walk]) -> State:
        self.cost["flops"] += sum(
            self.plan[step].cost.at(len(w.hidden), len(w.hidden)) for w in walks
        )
        length = self.state.hidden.shape[1]
        padded = [functional.pad(w.hidden, (0, 0, 0, length - len(w.hidden))) for w in walks]
        places = self.state.rows[[walk.place for walk in walks]]
        return replace(self.state, hidden=torch.stack(padded), rows=places)
