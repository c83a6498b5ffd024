"""Each task takes a file's rows, and gives a model's quality and work on them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from depthc.errors import DataError
from depthc.evaluation.column_names import fields_of
from depthc.evaluation.data import Columns, examples_of
from depthc.evaluation.language.answers import final_answer, same_answer
from depthc.evaluation.language.corpus import as_requests, joined, perplexity, windows
from depthc.evaluation.language.likelihood import Ids, Scored, Scorer, encode_pair
from depthc.evaluation.language.questions import Question, read_question
from depthc.evaluation.records import records_of
from depthc.evaluation.running import sample_rows
from depthc.progress import track
from depthc.runtime.language import LanguageModel, Prompt

TASKS = ("perplexity", "choice", "letter", "answer", "short-answer")

_WINDOW = 1024
_SOLUTION_TOKENS, _SHORT_TOKENS = 256, 12
_BOX = "\\boxed{"
_BATCH = 16
_INSTRUCTION = "Solve this step by step, and end with the final answer in \\boxed{}."


@dataclass(frozen=True)
class Result:
    figures: dict[str, Any]
    answers: np.ndarray  # For each token or question: what agreement compares.
    mean_blocks: float  # For a token that is scored or generated.
    mean_flops: float
    windows: Sequence[Scored] = ()  # Of running text.


@dataclass(frozen=True)
class Perplexity:
    rows: list[list[int]]
    with_prompt: bool

    def prompts(self, model: LanguageModel) -> Sequence[Ids]:
        return self.rows

    def run(self, model: LanguageModel) -> Result:
        scored = scorer(model)(as_requests(self.rows, model.encoder, self.with_prompt))
        picks = joined(scored, "picks")
        right = float((picks == joined(scored, "tokens")).mean())
        figures = {"perplexity": perplexity(scored), "accuracy": right, "tokens": len(picks)}
        return Result(figures, picks, *_work(scored), scored)


@dataclass(frozen=True)
class MultipleChoice:
    rows: list[Question]
    by_letter: bool

    def prompts(self, model: LanguageModel) -> Sequence[Ids]:
        return [model.encoder.whole(self.pairs(question)[0][0]) for question in self.rows]

    def run(self, model: LanguageModel) -> Result:
        pairs = [pair for question in self.rows for pair in self.pairs(question)]
        scored = scorer(model)([encode_pair(model.encoder, *pair) for pair in pairs])
        sums = (one.log_probabilities.sum() for one in scored)
        scores = [np.fromiter(sums, float, len(question.choices)) for question in self.rows]
        picks, keys = np.array([s.argmax() for s in scores]), [q.answer for q in self.rows]
        figures = _accuracy(self.rows, picks == keys)
        if not self.by_letter and not any(question.has_blank for question in self.rows):
            lengths = ([max(1, len(choice)) for choice in q.choices] for q in self.rows)
            fair = np.array([(s / n).argmax() for s, n in zip(scores, lengths, strict=True)])
            figures["accuracy_by_length"] = float((fair == keys).mean())
        return Result(figures, picks, *_work(scored))

    def pairs(self, question: Question) -> list[tuple[str, str]]:
        return question.by_letter() if self.by_letter else question.by_likelihood()


@dataclass(frozen=True)
class GeneratedAnswer:
    rows: list[Question]
    short: bool  # Whether the model must answer at once, with no working.

    def prompts(self, model: LanguageModel) -> Sequence[Ids]:
        return [model.encode(self._prompt(model, question)).ids for question in self.rows]

    def run(self, model: LanguageModel) -> Result:
        prompts = [self._prompt(model, question) for question in self.rows]
        options = self.options(model)
        solutions = []
        for start in track(range(0, len(prompts), _BATCH), "Generating"):
            solutions += model.predict(prompts[start : start + _BATCH], **options)
        answers = [self.read(solution["text"]) for solution in solutions]
        right = np.array(list(map(same_answer, answers, (q.answer for q in self.rows))))
        blocks = np.mean([len(path) for solution in solutions for path in solution["paths"]])
        flops = np.mean([count for solution in solutions for count in solution["flops"]])
        return Result(_accuracy(self.rows, right), np.array(answers), float(blocks), float(flops))

    def options(self, model: LanguageModel) -> dict[str, Any]:
        longest, context = max(map(len, self.prompts(model))), model.manifest.signature.max_length
        most, stop = (_SHORT_TOKENS, "\n") if self.short else (_SOLUTION_TOKENS, "\nQuestion:")
        room = most if context is None else min(most, context - longest)
        return {"max_new_tokens": max(1, room), "do_sample": False, "stop_strings": stop}

    def read(self, text: str) -> str:
        return final_answer(_BOX * self.short + text)

    def _prompt(self, model: LanguageModel, question: Question) -> Prompt:
        if self.short:
            return f"Question: {question.text}\nAnswer: ${_BOX}"
        if model.language.chat_template is None:
            return f"Question: {question.text}\nAnswer:"
        return [{"role": "user", "content": f"{question.text}\n{_INSTRUCTION}"}]


Task = Perplexity | MultipleChoice | GeneratedAnswer


def read_task(
    data: Any,
    model: LanguageModel,
    name: str | None = None,
    limit: int | None = None,
    columns: Columns | None = None,
    window: int = _WINDOW,
) -> Task:
    """Without a name, the file's fields tell. `limit` draws that many questions or windows."""
    if name not in (None, *TASKS):
        raise DataError(f"No task {name!r}; expected one of {', '.join(TASKS)}.")
    found, source = records_of(data)
    records = list(found)
    fields = fields_of(records[0][1])
    name = name or (
        "choice" if "choices" in fields else "answer" if "answer" in fields else TASKS[0]
    )
    if name == "perplexity":
        rows = windows(examples_of(records, source, columns), model.encoder, window)
        return Perplexity(sample_rows(rows, limit or len(rows)), model.language.routes_by_prompt)
    generated = name.endswith("answer")
    questions = [read_question(record, with_choices=not generated) for record in records]
    questions = sample_rows(questions, limit or len(questions))
    if generated:
        return GeneratedAnswer(questions, name == "short-answer")
    return MultipleChoice(questions, name == "letter")


def scorer(model: LanguageModel) -> Scorer:
    manifest = model.manifest
    by_prompt = model.language.routes_by_prompt
    return Scorer(model.engine, manifest.plan, by_prompt, manifest.signature.max_length)


def _work(scored: Sequence[Scored]) -> tuple[float, float]:
    return float(joined(scored, "blocks").mean()), float(joined(scored, "flops").mean())


def _accuracy(questions: Sequence[Question], right: np.ndarray) -> dict[str, Any]:
    figures: dict[str, Any] = {"accuracy": float(right.mean()), "questions": len(right)}
    for field in dict.fromkeys(itertools.chain(*(question.groups for question in questions))):
        groups = np.array([question.groups.get(field, "") for question in questions])
        figures[f"by_{field}"] = {
            g: float(right[groups == g].mean()) for g in sorted(set(groups.tolist()))
        }
    return figures
