"""Questions with an answer key, as ARC, PIQA, Winogrande, MMLU, GSM8K and MATH give them."""

from __future__ import annotations

import string
from dataclasses import dataclass
from typing import Any

from depthc.errors import DataError
from depthc.evaluation.column_names import fields_of
from depthc.evaluation.files import Record

_QUESTION_FIELDS = ("question", "problem", "sentence", "goal")
_GROUP_FIELDS = ("level", "subject")
_BLANK = "_"


@dataclass(frozen=True)
class Question:
    text: str
    choices: list[str]
    answer: Any  # An index into the choices if there are any, or else a text.
    has_blank: bool
    groups: dict[str, str]

    def by_likelihood(self) -> list[tuple[str, str]]:
        """For each choice, a prompt and a continuation. A blank's choice is part of the prompt."""
        if self.has_blank:
            before, _, after = self.text.partition(_BLANK)
            return [(before + choice, f" {after.strip()}") for choice in self.choices]
        return [(f"Question: {self.text}\nAnswer:", f" {choice}") for choice in self.choices]

    def by_letter(self) -> list[tuple[str, str]]:
        letters = string.ascii_uppercase[: len(self.choices)]
        lines = [f"{letter}. {text}" for letter, text in zip(letters, self.choices, strict=True)]
        prompt = "\n".join([self.text.strip(), *lines, "Answer:"])
        return [(prompt, f" {letter}") for letter in letters]


def read_question(record: Record, *, with_choices: bool) -> Question:
    place, row = record[0], fields_of(record[1])
    field = next((name for name in _QUESTION_FIELDS if isinstance(row.get(name), str)), None)
    if field is None or row.get("answer") is None:
        raise DataError(
            f"{place} has the fields {list(row)}; expected 'answer', and a text in one of "
            f"{list(_QUESTION_FIELDS)}."
        )
    groups = {name: str(row[name]) for name in _GROUP_FIELDS if name in row}
    if not with_choices:
        if "choices" in row:
            raise DataError(f"{place} has choices; its tasks are 'choice' and 'letter'.")
        return Question(row[field], [], str(row["answer"]), False, groups)
    choices = row.get("choices")
    if not isinstance(choices, list) or not 2 <= len(choices) <= len(string.ascii_uppercase):
        raise DataError(f"{place}: 'choices' is {choices!r:.60}; expected a list of 2 to 26 texts.")
    choices = list(map(str, choices))
    has_blank = field == "sentence" and _BLANK in row[field]
    return Question(row[field], choices, _index(place, row["answer"], choices), has_blank, groups)


def _index(place: str, answer: Any, choices: list[str]) -> int:
    """A number counts from 0. A text is a choice itself, or else its letter."""
    letters = list(string.ascii_uppercase[: len(choices)])
    for options in (range(len(choices)), choices, letters):
        if answer in options:
            return list(options).index(answer)
    raise DataError(
        f"{place}: the answer {answer!r} is not among the {len(choices)} choices; expected an "
        "index from 0, a letter, or a choice's text."
    )
