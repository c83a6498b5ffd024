"""Decides which part of the user's data is the text, and which is the label."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from depthc.errors import DataError
from depthc.evaluation.files import Record, read_records
from depthc.runtime.text import Text

_LABEL_NAMES = ("label", "labels")
_IGNORED_NAMES = ("id", "idx", "", "unnamed: 0")


@dataclass(frozen=True)
class Example:
    text: Text
    label: Any  # As the user wrote it; None where there is none.
    place: str


@dataclass(frozen=True)
class Columns:
    """The user's own choice of columns, for data that leaves it unclear."""

    text: str | Sequence[str] = ()
    label: str | None = None


def read_examples(data: Any, columns: Columns | None = None, name: str = "data") -> list[Example]:
    """From a file, a DataFrame, a dict of columns, or a list of texts, pairs or dicts."""
    return examples_of(*as_records(data, name), columns)


def as_records(data: Any, name: str = "data") -> tuple[list[Record], str]:
    """With what to call them in a message."""
    if isinstance(data, str | os.PathLike):
        name, records = str(data), read_records(Path(data))
    else:
        records = [(f"{name}[{index}]", row) for index, row in enumerate(_rows(data, name))]
    if not records:
        raise DataError(f"{name} is empty: it has no rows.")
    return records, name


def examples_of(records: list[Record], name: str, columns: Columns | None) -> list[Example]:
    if isinstance(records[0][1], Mapping):
        return _from_mappings(records, columns or Columns(), name)
    return [Example(_plain_text(place, row), None, place) for place, row in records]


def _rows(data: Any, name: str) -> Iterable[Any]:
    if hasattr(data, "itertuples"):
        return data.to_dict("records")
    if isinstance(data, Mapping):
        if len({len(column) for column in data.values()}) > 1:
            raise DataError(f"The columns of {name} have different lengths.")
        return [dict(zip(data, row, strict=True)) for row in zip(*data.values(), strict=True)]
    if not isinstance(data, Iterable):
        raise DataError(f"{name} is a {type(data).__name__}; expected a file or a list of texts.")
    return data


def _plain_text(place: str, row: Any) -> Text:
    if isinstance(row, str):
        return row
    if isinstance(row, list | tuple) and [type(part) for part in row] == [str, str]:
        return row[0], row[1]
    raise DataError(
        f"{place} is {str(row)[:60]}; expected a text or a pair of texts. To give labels, use "
        "dicts such as {'text': ..., 'label': ...} for every row."
    )


def _from_mappings(records: list[Record], columns: Columns, name: str) -> list[Example]:
    rows = []
    for place, row in records:
        if not isinstance(row, Mapping):
            raise DataError(f"{place} is {str(row)[:60]}; expected named fields, as above it.")
        rows.append({_normal(key): item for key, item in row.items()})
    text_names, label_name = _choose_columns(rows, columns, name)
    examples = []
    for (place, _), row in zip(records, rows, strict=True):
        parts = [_cell_text(place, column, row.get(column)) for column in text_names]
        text = parts[0] if len(parts) == 1 else (parts[0], parts[1])
        examples.append(Example(text, row.get(label_name) if label_name else None, place))
    return examples


def _choose_columns(
    rows: list[dict[str, Any]], columns: Columns, name: str
) -> tuple[list[str], str | None]:
    present = list(dict.fromkeys(key for row in rows for key in row))
    named = [columns.text] if isinstance(columns.text, str) else columns.text
    chosen = [_normal(column) for column in named]
    label = _normal(columns.label) if columns.label else None
    for column in [*chosen, *filter(None, [label])]:
        if column not in present:
            raise DataError(f"{name} has no column {column!r}; its columns are {present}.")
    label = label or next((column for column in _LABEL_NAMES if column in present), None)
    texts = chosen or [column for column in present if column not in (label, *_IGNORED_NAMES)]
    clear = chosen or all(_holds_text(rows, column, alone=len(texts) == 1) for column in texts)
    if len(texts) not in (1, 2) or not clear:
        raise DataError(
            f"Cannot tell which columns of {name} hold the text: it has {present}. Name one, or "
            "two for a pair, with --text-column, and any label with --label-column "
            "(text_columns= and label_column= in Python)."
        )
    return texts, label


def _holds_text(rows: list[dict[str, Any]], column: str, *, alone: bool) -> bool:
    """Beside another column, one of single words is more likely a label than half of a pair."""
    texts = [cell for row in rows if isinstance(cell := row.get(column), str)]
    has_words = any(character.isalpha() for text in texts for character in text)
    like_labels = all(len(text.split()) <= 1 and len(text) < 24 for text in texts)
    return has_words and (alone or not like_labels)


def _cell_text(place: str, column: str, cell: Any) -> str:
    if not isinstance(cell, str):
        raise DataError(f"{place}: {column!r} is {str(cell)[:60]}; expected text.")
    return cell


def _normal(column: Any) -> str:
    return str(column).strip().lower()
