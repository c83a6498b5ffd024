"""Decides which part of the user's data is the model's input, and which is the label."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from depthc.errors import DataError
from depthc.evaluation import column_names as usual
from depthc.evaluation.files import Record
from depthc.evaluation.records import records_of
from depthc.runtime.tasks import Words

_SAMPLE_ROWS = 2000  # These settle the columns, so that the rest need not be in memory.

Fields = dict[str, Any]


@dataclass(frozen=True)
class Example:
    input: Any  # A text, a pair, Words, a query with its passages, or an image.
    label: Any  # As the user wrote it; None where there is none.
    place: str


@dataclass(frozen=True)
class Columns:
    """The user's own choice of columns and of label names, for data that leaves them unclear."""

    text: str | Sequence[str] = ()
    label: str | None = None
    label_map: Mapping[Any, Any] | None = field(default=None, hash=False)


def read_examples(data: Any, columns: Columns | None = None, name: str = "data") -> list[Example]:
    return list(each_example(data, columns, name))


def each_example(
    data: Any, columns: Columns | None = None, name: str = "data"
) -> Iterator[Example]:
    return _examples(*records_of(data, name), columns)


def examples_of(records: Sequence[Record], name: str, columns: Columns | None) -> list[Example]:
    return list(_examples(iter(records), name, columns))


def _examples(records: Iterator[Record], name: str, columns: Columns | None) -> Iterator[Example]:
    sample, columns = list(itertools.islice(records, _SAMPLE_ROWS)), columns or Columns()
    named = isinstance(sample[0][1], Mapping)
    folder = Path(name) if os.path.isdir(name) else Path(name).parent
    layout = (
        _Layout([_fields(*record) for record in sample], columns, name, folder) if named else None
    )
    for place, row in itertools.chain(sample, records):
        try:
            given, label = (
                layout.read(_fields(place, row)) if layout else (_plain(place, row), None)
            )
        except (TypeError, KeyError) as error:
            raise DataError(f"{place}: {error}.") from error
        yield Example(given, label, place)


def _fields(place: str, row: Any) -> Fields:
    if not isinstance(row, Mapping):
        raise DataError(f"{place} is {str(row)[:60]}; expected named fields, as above it.")
    return usual.fields_of(row)


def _plain(place: str, row: Any) -> Any:
    if isinstance(row, str | bytes | os.PathLike) or hasattr(row, "__array_interface__"):
        return row
    if isinstance(row, list | tuple) and row and isinstance(row[0], str):
        if len(row) == 2 and isinstance(row[1], list | tuple):
            return row[0], list(row[1])
        if all(isinstance(part, str) for part in row):
            return tuple(row) if len(row) == 2 else Words(row)
    raise DataError(
        f"{place} is {str(row)[:60]}; expected a text, a pair of texts or an image. To give "
        "labels, use dicts such as {'text': ..., 'label': ...} for every row."
    )


class _Layout:
    """The columns that hold the input and the label."""

    def __init__(self, rows: list[Fields], columns: Columns, name: str, folder: Path) -> None:
        self.rows, self.name, self.folder = rows, name, folder
        self.present = list(dict.fromkeys(key for row in rows for key in row))
        named = [columns.text] if isinstance(columns.text, str) else columns.text
        chosen, label = (
            list(map(usual.normal, named)),
            columns.label and usual.normal(columns.label),
        )
        for column in [*chosen, *filter(None, [label])]:
            if column not in self.present:
                raise DataError(f"{name} has no column {column!r}; its columns are {self.present}.")
        self.label = label or self._first(usual.LABELS)
        self.inputs = chosen or self._inputs()
        self.label = self.label or self._label_beside(self.inputs)
        self.renamed = {str(k).strip().lower(): v for k, v in (columns.label_map or {}).items()}
        # A text may end in a file's name by chance, so under any other name every cell must.
        self.is_image = (any if self.inputs[0] in usual.IMAGES else all)(
            usual.is_image(row.get(self.inputs[0])) for row in rows
        )
        if len(self.inputs) > 2:
            raise self._unclear()

    def read(self, row: Fields) -> tuple[Any, Any]:
        label = self._translated(row.get(self.label or usual.LABELS[0]))
        if self.is_image:
            regions = self._regions(row) if label is None or usual.is_list(label) else None
            return self._image(self.inputs[0], row), regions or label
        cells = [_text(column, row.get(column)) for column in self.inputs]
        if len(cells) == 2:
            return tuple(cells), label
        if isinstance(cells[0], str) and self.inputs[0] in usual.WORDS:
            return Words(cells[0].split()), label
        return Words(cells[0]) if isinstance(cells[0], list) else cells[0], label

    def _inputs(self) -> list[str]:
        free = [c for c in self.present if c not in (self.label, *usual.IGNORED)]
        words, passages = self._first(usual.WORDS), self._first(usual.PASSAGES)
        if {"question", "context"} <= set(free):
            return ["question", "context"]
        if passages and (query := self._first(usual.QUERIES)):
            return [query, passages]
        if words and self._holds(words, usual.is_list):
            return [words]
        if (image := self._first(usual.IMAGES)) and self._holds(image, usual.is_image):
            return [image]
        if len(free) > 1:
            free = [c for c in free if c not in usual.OTHER_LABELS or self._is_prose(c)]
        known = [column for column in free if column in usual.TEXTS]
        if len(known) in (1, 2) and not any(self._is_prose(c) for c in free if c not in known):
            return known
        if len(free) in (1, 2) and all(self._is_prose(c, alone=len(free) == 1) for c in free):
            return free
        raise self._unclear()

    def _label_beside(self, inputs: list[str]) -> str | None:
        found = [c for c in usual.OTHER_LABELS if c in self.present and c not in inputs]
        if len(found) > 1:
            raise DataError(
                f"Cannot tell which of {found} holds the labels of {self.name}. Name it with "
                "--label-column (label_column= in Python)."
            )
        return found[0] if found else None

    def _translated(self, label: Any) -> Any:
        if usual.is_list(label):
            return list(map(self._translated, label))
        return self.renamed.get(str(label).strip().lower(), label) if self.renamed else label

    def _image(self, column: str, row: Fields) -> Any:
        """A path counts from the data's own folder."""
        cell = row.get(column)
        cell = (cell.get("bytes") or cell.get("path")) if isinstance(cell, Mapping) else cell
        if cell is None or (isinstance(cell, str) and not cell):
            raise TypeError(f"{column!r} is empty; expected an image")
        return self.folder / cell if isinstance(cell, str) else cell

    def _regions(self, row: Fields) -> Fields:
        """A row may have both boxes and a mask. The model's task takes what it needs."""
        found, objects = {}, row.get("objects") or row
        if boxes := next((name for name in usual.BOXES if name in objects), None):
            classes: Any = next(
                (objects[name] for name in usual.BOX_CLASSES if name in objects), []
            )
            found = {"boxes": list(objects[boxes]), "classes": self._translated(classes)}
        mask = next((name for name in usual.MASKS if row.get(name) is not None), None)
        return found | ({"mask": self._image(mask, row)} if mask else {})

    def _first(self, names: Iterable[str]) -> str | None:
        return next((name for name in names if name in self.present), None)

    def _holds(self, column: str, fits: Callable[[Any], bool]) -> bool:
        return any(fits(row.get(column)) for row in self.rows)

    def _is_prose(self, column: str, *, alone: bool = False) -> bool:
        """Beside another column, one of single words is more likely a label than half of a pair."""
        texts = [cell for row in self.rows if isinstance(cell := row.get(column), str)]
        has_words = any(character.isalpha() for text in texts for character in text)
        like_labels = all(len(text.split()) <= 1 and len(text) < 24 for text in texts)
        return has_words and (alone or not like_labels)

    def _unclear(self) -> DataError:
        return DataError(
            f"Cannot tell which columns of {self.name} hold the text: it has {self.present}. Name "
            "one, or two for a pair, with --text-column, and any label with --label-column "
            "(text_columns= and label_column= in Python)."
        )


def _text(column: str, cell: Any) -> str | list[str]:
    if usual.is_list(cell) and all(isinstance(part, str) for part in cell):
        return list(cell)
    if not isinstance(cell, str):
        raise TypeError(f"{column!r} is {str(cell)[:60]}; expected text")
    return cell
