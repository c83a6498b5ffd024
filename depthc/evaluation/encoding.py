"""From the user's examples to the rows that the model reads."""

from __future__ import annotations

from collections.abc import Sequence

from depthc.errors import DataError, InputError
from depthc.evaluation.data import Example
from depthc.runtime.rows import Encoder, Row
from depthc.runtime.tasks import Task


def encode_examples(task: Task, encoder: Encoder, examples: Sequence[Example]) -> list[Row]:
    """An input that the model cannot take is named by its place."""
    try:
        return task.encode(encoder, [example.input for example in examples])
    except InputError as error:
        if len(examples) == 1:
            raise DataError(f"{examples[0].place}: {error}") from error
    halves = examples[: len(examples) // 2], examples[len(examples) // 2 :]
    return [row for half in halves for row in encode_examples(task, encoder, half)]
