"""Reads a data file into records, each with the line that it came from."""

from __future__ import annotations

import csv
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

import clevercsv

from depthc.errors import DataError, summary_of
from depthc.evaluation import column_names
from depthc.runtime.text import MAX_CHARACTERS

# A row of any shape, and where to find it, for messages.
Record = tuple[str, Any]

_SEPARATORS = [",", ";", "\t", "|"]
_SAMPLE_LINES, _PARQUET_ROWS = 200, 1024
_LONGEST_COLUMN_NAME = 4  # In words.
_LONGEST_TITLE = 6  # In lines.


def read_records(path: Path) -> Iterator[Record]:
    """Blank rows are passed over. Every other row is given, or named in an error."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            if path.suffix.lower() not in READERS:
                raise DataError(f"Cannot tell the format of {path}; expected {', '.join(READERS)}.")
            yield from READERS[path.suffix.lower()](path, file)
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror or error}.") from error
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def _lines(path: Path, file: TextIO) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(file, start=1):
        if line.strip():
            yield f"{path}, line {number}", line.removesuffix("\n")


def _json_lines(path: Path, file: TextIO) -> Iterator[Record]:
    for place, line in _lines(path, file):
        try:
            yield place, json.loads(line)
        except (ValueError, RecursionError) as error:
            raise DataError(
                f"{place} is not JSON ({getattr(error, 'msg', error)}); expected one object a line."
            ) from error


def _json(path: Path, file: TextIO) -> Iterator[Record]:
    """A list of rows, alone or as the one list in an object; columns; or JSON Lines."""
    try:
        content = json.load(file)
    except (json.JSONDecodeError, RecursionError) as error:
        if getattr(error, "msg", "") != "Extra data" and getattr(error, "doc", "?").strip():
            raise DataError(
                f"{path}, line {getattr(error, 'lineno', 1)} is not JSON ({error})."
            ) from error
        file.seek(0)
        yield from _json_lines(path, file)
        return
    for number, row in enumerate(_json_rows(content), start=1):
        yield f"{path}, item {number}", row


def _json_rows(content: Any) -> Iterable[Any]:
    if not isinstance(content, dict):
        return content if isinstance(content, list) else [content]
    lists = [item for item in content.values() if isinstance(item, list)]
    if len(lists) == 1 and all(isinstance(row, dict) for row in lists[0]):
        return lists[0]
    columns = [list(c.values()) if isinstance(c, dict) else c for c in content.values()]
    are_columns = all(isinstance(c, list) and len(c) == len(columns[0]) for c in columns)
    if are_columns and content.keys().isdisjoint(column_names.WORDS):
        return (dict(zip(content, row, strict=True)) for row in zip(*columns, strict=True))
    return [content]


def _parquet(path: Path, _: TextIO) -> Iterator[Record]:
    from pyarrow import ArrowException, parquet

    try:
        batches = parquet.ParquetFile(path).iter_batches(_PARQUET_ROWS)
        for number, row in enumerate((r for batch in batches for r in batch.to_pylist()), start=1):
            yield f"{path}, row {number}", row
    except ArrowException as error:
        raise DataError(f"{path} is not Parquet ({summary_of(error)}).") from error


def _table(path: Path, file: TextIO) -> Iterator[Record]:
    rows = _cells(path, file)
    top = _below_title(list(itertools.islice(rows, _LONGEST_TITLE)))
    if not top:
        return
    header = top[0][1]
    _check_header(*top[0])
    for place, cells in itertools.chain(top[1:], rows):
        if any(cell.strip() for cell in cells[len(header) :]):
            raise DataError(
                f"{place} has {len(cells)} cells, and the header has {len(header)}. Put quotes "
                "around text that holds the separator, and remove any title above the header."
            )
        yield place, dict(zip(header, cells, strict=False))


def _below_title(rows: list[tuple[str, list[str]]]) -> list[tuple[str, list[str]]]:
    """Lines with no usual column name are a title if a row with one follows them."""
    for index, (_, cells) in enumerate(rows):
        names = set(map(column_names.normal, cells)) - {""}
        if names & column_names.ALL:
            return rows[index:]
        if len(names) > 1:
            break
    return rows


def _cells(path: Path, file: TextIO) -> Iterator[tuple[str, list[str]]]:
    top = list(itertools.islice(file, _SAMPLE_LINES))
    sample = "".join(top).replace("\0", "")
    one_column = column_names.normal(sample.partition("\n")[0]) in column_names.ALL
    dialect = None if one_column else clevercsv.Detector().detect(sample, delimiters=_SEPARATORS)
    separator = dialect.delimiter if dialect and dialect.delimiter else ","
    # Tab-separated text is often written with no quoting, so that a quote is just a character.
    unquoted = separator == "\t" and dialect is not None and dialect.quotechar != '"'
    quoting: Any = csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    lines = itertools.chain(top, file)
    reader = csv.reader(
        lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True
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


READERS: dict[str, Callable[[Path, TextIO], Iterator[Record]]] = {
    **dict.fromkeys([".jsonl", ".ndjson"], _json_lines),
    **dict.fromkeys([".csv", ".tsv"], _table),
    ".json": _json,
    ".parquet": _parquet,
    ".txt": _lines,
}
