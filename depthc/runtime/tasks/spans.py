"""Tasks whose answers are parts of the text."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any, Iterator, Sequence, Tuple

import numpy as np

from depthc.errors import InputError
from depthc.runtime.rows import Row
from depthc.runtime.tasks.base import Outputs, Task, softmax
from depthc.runtime.text import Tokens

_LONGEST_ANSWER = 30  # In tokens.
_OUTSIDE = "O"


class Words(Tuple[str, ...]):
    """A text that the user has split already."""


@dataclass(frozen=True, eq=False)
class Located(Tokens):
    text: str = ""
    spans: Sequence[Any] = ()  # The first and the last character of each word, or each token.
    places: Sequence[Any] = ()  # Its first token; None for a word that was cut, or has none.


@dataclass(frozen=True)
class Tagger(Task):
    """A word's tag is that of its first token."""

    labels: list[str]

    def parts(self, given: Any) -> list[Any]:
        if isinstance(given, str):
            return [given]
        if not isinstance(given, (list, tuple)) or not all(isinstance(w, str) for w in given):
            raise InputError("Each row must be a text, or a list of words.")
        return [" ".join(given)]

    def encode(self, encoder: Any, inputs: Sequence[Any]) -> list[Row]:
        texts = [self.parts(given)[0] for given in inputs]
        rows: list[Row] = []
        for given, text, (row, found) in zip(inputs, texts, encoder.locate(texts)):
            if isinstance(given, str):
                words = dict.fromkeys(word for word in found.word_ids if word is not None)
                spans = [_trimmed(text, *found.word_to_chars(word)) for word in words]
            else:
                ends = itertools.accumulate(len(word) + 1 for word in given)
                spans = [(end - len(word) - 1, end - 1) for word, end in zip(given, ends)]
            places = [found.char_to_token(start) if start < end else None for start, end in spans]
            rows.append(Located(row.ids, row.type_ids, row.truncated, text, spans, places))
        return rows

    def read(self, outputs: Outputs, row: Located) -> dict[str, Any]:
        chances = softmax(next(iter(outputs.values())))
        best, scores = chances.argmax(-1).tolist(), chances.max(-1).tolist()
        tags = [None if place is None else self.labels[best[place]] for place in row.places]
        entities = []
        for label, first, last in entities_of(tags):
            start, end = row.spans[first][0], row.spans[last][1]
            score = min(scores[place] for place in row.places[first : last + 1])
            text = row.text[start:end]
            entities.append(
                {"label": label, "score": score, "text": text, "start": start, "end": end}
            )
        return {"tokens": [row.text[a:b] for a, b in row.spans], "tags": tags, "entities": entities}

    def describe(self, readings: Sequence[Any]) -> dict[str, Any]:
        return readings[0]


def entities_of(tags: Sequence[str | None]) -> Iterator[tuple[str, int, int]]:
    """Each one's type, first word and last word, by CoNLL's rules. A bare tag is one word's."""
    marks = [(t[0], t[2:]) if t and t[1:2] == "-" else ("S", t or _OUTSIDE) for t in tags]
    first = 0
    for place, (mark, kind) in enumerate(marks):
        after, next_kind = marks[place + 1] if place + 1 < len(marks) else ("S", _OUTSIDE)
        if mark in "ELSU" or after in "BSU" or kind != next_kind:
            if kind != _OUTSIDE:
                yield kind, first, place
            first = place + 1


@dataclass(frozen=True)
class Answerer(Task):
    """It is given a question and a context, and answers with the likeliest span of the context."""

    def encode(self, encoder: Any, inputs: Sequence[Any]) -> list[Row]:
        if any(isinstance(given, str) for given in inputs):
            raise InputError("Each row must be a question and its context: a pair of texts.")
        rows: list[Row] = []
        for given, (row, found) in zip(inputs, encoder.locate(inputs)):
            places = [place for place, side in enumerate(found.sequence_ids) if side == 1]
            if not places:
                raise InputError(f"The question {given[0][:60]!r} has an empty context.")
            spans = found.offsets[places[0] : places[-1] + 1]
            rows.append(Located(row.ids, row.type_ids, row.truncated, given[1], spans, places))
        return rows

    def read(self, outputs: Outputs, row: Located) -> dict[str, Any]:
        starts, ends = (softmax(outputs[f"{side}_logits"][row.places]) for side in ("start", "end"))
        padded = np.pad(ends, (0, _LONGEST_ANSWER - 1))
        chances = (
            starts[:, None] * padded[np.arange(len(ends))[:, None] + np.arange(_LONGEST_ANSWER)]
        )
        first, more = divmod(int(chances.argmax()), _LONGEST_ANSWER)
        start, end = _trimmed(row.text, row.spans[first][0], row.spans[first + more][1])
        return {
            "answer": row.text[start:end],
            "score": float(chances.max()),
            "start": start,
            "end": end,
        }

    def describe(self, readings: Sequence[Any]) -> dict[str, Any]:
        return readings[0]


def _trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    """Some tokenizers count the space before a word as part of it."""
    return end - len(text[start:end].lstrip()), end
