"""Reads the user's data as the kind of problem that the model has."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from depthc.backends.target import Target
from depthc.errors import SearchError
from depthc.evaluation.data import Columns, read_examples
from depthc.evaluation.language.tasks import read_task
from depthc.fitting.subject import Subject
from depthc.packaging import package
from depthc.policies.policy import Policy
from depthc.searching.problems.language import language_problem
from depthc.searching.problems.problem import Problem
from depthc.searching.problems.rows import RowProblem

_WINDOW = 128


def read_problem(
    subject: Subject, data: Any, holdout: Any, task: str | None, columns: Columns
) -> tuple[Problem, int]:
    """The data's inputs and then the holdout's, with the number of the former."""
    if not subject.captured.origin.generates:
        if task is not None:
            raise SearchError("A task is for language models. A classifier has its own.")
        if not (subject.answers_rows and subject.reads_text and subject.has_one_stream):
            raise SearchError(
                "search takes language models, and classifiers and regressors of text with one "
                "stack. A Budget takes other tasks."
            )
        own = read_examples(data, columns)
        others = [] if holdout is None else read_examples(holdout, columns, "holdout")
        return RowProblem(subject, own + others), len(own)
    model: Any = package(Target("torch").build(subject.plain), Policy(), subject.source, {})
    read: Any = read_task(data, model, task, None, columns, _WINDOW)
    more: Any = holdout is not None and read_task(holdout, model, task, None, columns, _WINDOW)
    if more and type(more) is not type(read):
        raise SearchError("The holdout has other fields than the data. Give two of one task.")
    both = replace(read, rows=read.rows + more.rows) if more else read
    return language_problem(subject, both, model), len(read.rows)
