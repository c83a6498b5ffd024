"""Tasks whose answers are parts of the text."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any, Iterator, Sequence, Tuple

import numpy as np

from depthc.errors import InputError
from depthc.runtime.rows import Group, Row
from depthc.runtime.tasks.base import Outputs, Task, softmax
from depthc.runtime.text import Tokens

_LONGEST_ANSWER, _WINDOW_OVERLAP = 30, 128  # In tokens.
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
        for given, text, found in zip(inputs, texts, encoder.locate(texts)):
            if isinstance(given, str):
                words = dict.fromkeys(word for word in found.word_ids if word is not None)
                spans = [_trimmed(text, *found.word_to_chars(word)) for word in words]
            else:
                ends = itertools.accumulate(len(word) + 1 for word in given)
                spans = [(end - len(word) - 1, end - 1) for word, end in zip(given, ends)]
            places = [found.char_to_token(start) if start < end else None for start, end in spans]
            rows.append(
                Located(found.ids, found.type_ids, bool(found.overflowing), text, spans, places)
            )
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
        for (question, context), found in zip(inputs, encoder.locate(inputs, cut=False)):
            if 1 not in found.sequence_ids:
                raise InputError(f"The question {question[:60]!r} has an empty context.")
            windows = list(_windows(found, context, encoder.settings.max_length or len(found)))
            rows.append(Group(windows, windows[0].truncated) if len(windows) > 1 else windows[0])
        return rows

    def read(self, outputs: Outputs, row: Located) -> dict[str, Any]:
        logits = [outputs[f"{side}_logits"][row.places] for side in ("start", "end")]
        starts, ends = map(softmax, logits)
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
            "logit": float(logits[0][first] + logits[1][first + more]),
        }

    def describe(self, readings: Sequence[Any]) -> dict[str, Any]:
        """Logits compare across windows. Scores do not, as they sum to 1 in each."""
        best = max(readings, key=lambda reading: reading["logit"])
        return {name: item for name, item in best.items() if name != "logit"}


def _windows(found: Any, context: str, limit: int) -> Iterator[Located]:
    """The question with each stretch of the context. Past half of the room, it may be cut."""
    ids, types, offsets, sides = found.ids, found.type_ids, found.offsets, found.sequence_ids
    asked, told, fixed = ([n for n, s in enumerate(sides) if s == side] for side in (0, 1, None))
    room = limit - len(fixed)
    kept = asked[: max(room - len(told), room // 2)]
    room -= len(kept)
    overlap = min(_WINDOW_OVERLAP, room // 2)
    for start in range(0, max(len(told) - overlap, 1), room - overlap):
        own = told[start : start + room]
        chosen = sorted(fixed + kept + own)
        places = [place for place, n in enumerate(chosen) if sides[n] == 1]
        tokens = [ids[n] for n in chosen], [types[n] for n in chosen], kept != asked
        yield Located(*tokens, context, [offsets[n] for n in own], places)


def _trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    """Some tokenizers count the space before a word as part of it."""
    return end - len(text[start:end].lstrip()), end
