"""Reads a data file into records, each with the line that it came from."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import clevercsv

from depthc.errors import DataError

# A row of any shape, and where to find it, for messages.
Record = tuple[str, Any]

_SEPARATORS = [",", ";", "\t", "|"]
_SAMPLE_LINES = 200
_LONGEST_COLUMN_NAME = 4  # In words.
_LONGEST_TITLE = 6  # In lines.
_USUAL_COLUMNS = {"id", "label", "labels", "text", "sentence", "sentence1", "review", "premise"}


def read_records(path: Path) -> list[Record]:
    """Blank rows are passed over. Every other row is returned, or named in an error."""
    reader = _READERS.get(path.suffix.lower())
    try:
        content = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise DataError(
            f"{path} is not UTF-8 text (see byte {error.start}). Save it as UTF-8."
        ) from error
    if reader is None:
        raise DataError(f"Cannot tell the format of {path}; expected {', '.join(_READERS)}.")
    return list(reader(path, content)) if content.strip() else []


def _lines(path: Path, content: str) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(content.split("\n"), start=1):
        if line.strip():
            yield f"{path}, line {number}", line


def _json_lines(path: Path, content: str) -> Iterator[Record]:
    for place, line in _lines(path, content):
        try:
            yield place, json.loads(line)
        except json.JSONDecodeError as error:
            raise DataError(
                f"{place} is not JSON ({error.msg}); expected one object a line."
            ) from error


def _json(path: Path, content: str) -> Iterator[Record]:
    if not content.lstrip().startswith("["):  # JSON Lines is often saved under this suffix.
        yield from _json_lines(path, content)
        return
    try:
        rows = json.loads(content)
    except json.JSONDecodeError as error:
        raise DataError(f"{path}, line {error.lineno} is not JSON ({error.msg}).") from error
    for number, row in enumerate(rows, start=1):
        yield f"{path}, item {number}", row


def _table(path: Path, content: str) -> Iterator[Record]:
    rows = _below_title(list(_cells(path, content)))
    if not rows:
        return
    header = rows[0][1]
    _check_header(*rows[0])
    for place, cells in rows[1:]:
        if any(cell.strip() for cell in cells[len(header) :]):
            raise DataError(
                f"{place} has {len(cells)} cells, and the header has {len(header)}. Put quotes "
                "around text that holds the separator, and remove any title above the header."
            )
        yield place, dict(zip(header, cells, strict=False))


def _below_title(rows: list[tuple[str, list[str]]]) -> list[tuple[str, list[str]]]:
    """Lines of one cell are a title if a row with a usual column name follows them."""
    for index, (_, cells) in enumerate(rows[:_LONGEST_TITLE]):
        names = {cell.strip().lower() for cell in cells} - {""}
        if names & _USUAL_COLUMNS:
            return rows[index:]
        if len(names) > 1:
            break
    return rows


def _cells(path: Path, content: str) -> Iterator[tuple[str, list[str]]]:
    sample = "\n".join(content.split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]).replace("\0", "")
    one_column = sample.partition("\n")[0].strip().lower() in _USUAL_COLUMNS
    dialect = None if one_column else clevercsv.Detector().detect(sample, delimiters=_SEPARATORS)
    separator = dialect.delimiter if dialect and dialect.delimiter else ","
    # Tab-separated text is often written with no quoting, so that a quote is just a character.
    unquoted = separator == "\t" and dialect is not None and dialect.quotechar != '"'
    quoting: Any = csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL
    csv.field_size_limit(max(csv.field_size_limit(), len(content)))
    reader = csv.reader(
        io.StringIO(content),
        delimiter=separator,
        quoting=quoting,
        skipinitialspace=True,
        strict=True,
    )
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield f"{path}, line {reader.line_num}", cells
    except csv.Error as error:
        raise DataError(f"{path}, line {reader.line_num}: {error}. Check its quotes.") from error


def _check_header(place: str, header: list[str]) -> None:
    names = [name.strip().lower() for name in header if name.strip()]
    if any(len(name.split()) > _LONGEST_COLUMN_NAME or name.isdigit() for name in names):
        raise DataError(f"{place} looks like data, not a header. Add a row of column names.")
    if len(set(names)) < len(names):
        raise DataError(f"{place} names a column twice: {header}. Rename one.")


_READERS = {".jsonl": _json_lines, ".json": _json, ".csv": _table, ".tsv": _table, ".txt": _lines}
