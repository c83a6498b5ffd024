"""A language model's tasks: multiple choice, next tokens, and generated answers."""

from __future__ import annotations

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import special

from depthc.evaluation.language import tasks
from depthc.evaluation.language.answers import same_answer
from depthc.evaluation.language.corpus import as_requests
from depthc.evaluation.language.likelihood import Ids, Request, check_request, encode_pair
from depthc.fitting.subject import Subject
from depthc.runtime.generation import Decoding, check_fits
from depthc.runtime.language import LanguageModel
from depthc.runtime.text import Tokens as Row
from depthc.searching.prefixes import Visit
from depthc.searching.problems.continuing import Continuing
from depthc.searching.problems.problem import GROUP, Answer, Batch, Problem, Walk
from depthc.searching.problems.tokens import Tokens, TokenTree

Rng = np.random.Generator | None


class LanguageProblem(Problem):
    keeps_keys = False

    def __init__(self, subject: Subject, task: Any, model: LanguageModel) -> None:
        self.subject, self.task, self.model = subject, task, model
        self.levels = [getattr(row, "groups", {}).get("level") for row in task.rows]

    @abstractmethod
    def texts(self, row: int) -> Sequence[Ids]: ...

    @abstractmethod
    def answers(self, batch: _Texts, walks: Sequence[Walk], rng: Rng) -> Iterator[list[Answer]]: ...

    def content(self, row: int) -> Any:
        return self.texts(row)

    def batch(self, rows: Sequence[int], cost: Counter[str]) -> Batch:
        return _Texts(self, rows, cost)

    def groups(self, rows: Sequence[int]) -> list[list[int]]:
        return [list(rows[start : start + GROUP]) for start in range(0, len(rows), GROUP)]

    def served(self, model: Any, rows: Sequence[int]) -> tuple[list[Any], float]:
        result = replace(self.task, rows=[self.task.rows[row] for row in rows]).run(model)
        return result.answers.tolist(), result.mean_blocks


class _Texts(Batch):
    def __init__(self, problem: LanguageProblem, rows: Sequence[int], cost: Counter[str]) -> None:
        self.problem, self.rows = problem, rows
        trees = [TokenTree.of(problem.texts(row)) for row in rows]
        self.tokens = Tokens(problem.subject, trees, cost)
        self.starts = self.tokens.starts

    def block(self, index: int, walks: Sequence[Walk]) -> list[Visit]:
        kept = None if self.problem.keeps_keys else 1
        return [visit[:kept] for visit in self.tokens.block(index, walks)]

    def answers(self, walks: Sequence[Walk], rng: Rng) -> Iterator[list[Answer]]:
        return self.problem.answers(self, walks, rng)


class _Scoring(LanguageProblem):
    """Each input is one or more continuations, whose prompts run once."""

    def _set(self, requests: list[list[Request]]) -> None:
        self.requests = requests
        self.prompts = [_row(own[0][0]) for own in requests]
        for request in (request for own in requests for request in own):
            check_request(request, self.model.manifest.signature.max_length)

    def texts(self, row: int) -> Sequence[Ids]:
        return [[*prompt, *continuation[:-1]] for prompt, continuation in self.requests[row]]


class Choices(_Scoring):
    def __init__(self, subject: Subject, task: tasks.MultipleChoice, model: LanguageModel) -> None:
        super().__init__(subject, task, model)
        self._set([[encode_pair(model.encoder, *p) for p in task.pairs(q)] for q in task.rows])
        self.keys = [question.answer for question in task.rows]

    def content(self, row: int) -> Any:
        return self.requests[row]

    def answers(self, batch: _Texts, walks: Sequence[Walk], rng: Rng) -> Iterator[list[Answer]]:
        requests = [self.requests[batch.rows[walk.place]] for walk in walks]
        scored = batch.tokens.score(walks, requests)
        scores = [np.array([one.log_probabilities.sum() for one in own]) for own in scored]
        while True:
            noisy = (s if rng is None else s + rng.gumbel(size=len(s)) for s in scores)
            pairs = zip((int(s.argmax()) for s in noisy), scores, strict=True)
            yield [Answer.of(pick, special.softmax(own)[pick]) for pick, own in pairs]


class NextTokens(_Scoring):
    """An answer is a window's likeliest next tokens, and is right by the share of them that are."""

    def __init__(self, subject: Subject, task: tasks.Perplexity, model: LanguageModel) -> None:
        super().__init__(subject, replace(task, with_prompt=True), model)
        self._set([[request] for request in as_requests(task.rows, model.encoder, True)])
        self.keys = [list(own[0][1]) for own in self.requests]

    def match(self, first: Any, second: Any) -> float:
        return float(np.equal(first, second).mean())

    def answers(self, batch: _Texts, walks: Sequence[Walk], rng: Rng) -> Iterator[list[Answer]]:
        requests = [self.requests[batch.rows[walk.place]] for walk in walks]
        scored = [own[0] for own in batch.tokens.score(walks, requests)]
        while True:
            answers = []
            for (chances, picks, sure), ((_, key),) in zip(scored, requests, strict=True):
                if rng is not None:  # Only whether a draw hits the key matters.
                    picks = np.where(rng.random(len(key)) < np.exp(chances), key, -1)
                answers.append(Answer.of(picks.astype(int).tolist(), np.exp(sure).mean()))
            yield answers

    def served(self, model: Any, rows: Sequence[int]) -> tuple[list[Any], float]:
        picks, blocks = super().served(model, rows)
        ends = np.cumsum([len(self.requests[row][0][1]) for row in rows])
        return [own.tolist() for own in np.split(picks, ends[:-1])], blocks


class Generated(LanguageProblem):
    keeps_keys = True

    def __init__(self, subject: Subject, task: tasks.GeneratedAnswer, model: LanguageModel) -> None:
        super().__init__(subject, task, model)
        self.prompts = list(map(_row, task.prompts(model)))
        self.keys = [question.answer for question in task.rows]
        self.options = model.options(task.options(model))
        check_fits(model.manifest, [prompt.ids for prompt in self.prompts], 1, self.options)

    def texts(self, row: int) -> Sequence[Ids]:
        return [self.prompts[row].ids]

    def match(self, first: Any, second: Any) -> float:
        return float(first != "" and same_answer(first, second))

    def answers(self, batch: _Texts, walks: Sequence[Walk], rng: Rng) -> Iterator[list[Answer]]:
        prompts = [self.prompts[batch.rows[walk.place]].ids for walk in walks]
        options = self.options
        while True:
            if rng is not None:
                plain: Any = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
                options = replace(options, do_sample=True, seed=int(rng.integers(2**31)), **plain)
            readers = [self.model.encoder.reader(prompt) for prompt in prompts]
            engine = Continuing(self.subject, batch.tokens, walks)
            decoding = Decoding(engine, prompts, options, False, readers)
            best = np.array([special.softmax(logits, axis=1).max(1) for logits in decoding])
            yield [
                Answer.of(self.task.read(row.text), best[: len(row.tokens), place].mean())
                for place, row in enumerate(decoding.rows)
            ]


def language_problem(subject: Subject, task: tasks.Task, model: LanguageModel) -> Problem:
    if isinstance(task, tasks.MultipleChoice):
        return Choices(subject, task, model)
    if isinstance(task, tasks.Perplexity):
        return NextTokens(subject, task, model)
    return Generated(subject, task, model)


def _row(ids: Ids) -> Row:
    return Row(list(ids), [0] * len(ids))
