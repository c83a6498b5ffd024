"""Turns whatever the user gave as data into rows, each with a place to name in messages."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from depthc.errors import DataError, summary_of
from depthc.evaluation.files import READERS, Record, read_records
from depthc.runtime.images import SUFFIXES

_HUB_NAME = re.compile(r"([\w.-]+/[\w.-]+)(?::([\w.-]+))??(?::([\w\[\]:%+-]+))?")
_INDEXES = ("labels", "metadata")


class ClassName(str):
    """A dataset's name for a class, which it numbers in its own way."""

    number: int


def records_of(data: Any, name: str = "data") -> tuple[Iterator[Record], str]:
    """With what to call the data in a message. A file is read as its rows are asked for."""
    if isinstance(data, str | os.PathLike):
        name, records = str(data), _named(data)
    else:
        records = ((f"{name}[{index}]", row) for index, row in enumerate(_rows(data, name)))
    if (first := next(records, None)) is None:
        raise DataError(f"{name} is empty: it has no rows.")
    return itertools.chain([first], records), name


def _named(data: str | os.PathLike[str]) -> Iterator[Record]:
    path, on_hub = Path(data), _HUB_NAME.fullmatch(str(data))
    if path.is_dir():
        return _folder(path)
    if on_hub and not (path.exists() or path.parent.exists() or path.suffix.lower() in READERS):
        rows = enumerate(_rows(_download(*on_hub.groups()), str(data)))
        return ((f"{data}, row {index}", row) for index, row in rows)
    return read_records(path)


def _folder(folder: Path) -> Iterator[Record]:
    """Its index if it has one, or else its images, labelled by subfolder if there are several."""
    for index in (folder / f"{stem}{suffix}" for stem in _INDEXES for suffix in (".jsonl", ".csv")):
        if index.exists():
            return read_records(index)
    files = sorted(f.relative_to(folder) for f in folder.rglob("*") if f.suffix.lower() in SUFFIXES)
    files = [file for file in files if not any(part.startswith(".") for part in file.parts)]
    labelled = all(file.parent.name for file in files) and len({f.parent for f in files}) > 1
    return (
        (str(folder / f), {"file": str(f), "label": f.parent.name if labelled else None})
        for f in files
    )


def _download(name: str, config: str | None, split: str | None) -> Any:
    import datasets

    try:
        return datasets.load_dataset(name, config, split=split)
    except Exception as error:
        raise DataError(
            f"{name!r} is no file here, and did not load from the hub ({summary_of(error)}). "
            "Expected a path, OWNER/NAME:SPLIT or OWNER/NAME:CONFIG:SPLIT."
        ) from error


def _rows(data: Any, name: str) -> Iterable[Any]:
    if hasattr(data, "itertuples"):
        return data.astype(object).where(data.notna(), None).to_dict("records")
    if isinstance(data, Mapping) and any(hasattr(part, "features") for part in data.values()):
        if len(data) > 1:
            raise DataError(
                f"{name} has the splits {list(data)}. Choose one, as in NAME:{next(iter(data))}."
            )
        return _rows(next(iter(data.values())), name)
    if isinstance(data, Mapping):
        if not all(hasattr(c, "__len__") and not isinstance(c, str) for c in data.values()):
            raise DataError(f"{name} is one row; expected a list of rows, or a dict of columns.")
        if len({len(column) for column in data.values()}) > 1:
            raise DataError(f"The columns of {name} have different lengths.")
        return [dict(zip(data, row, strict=True)) for row in zip(*data.values(), strict=True)]
    if not isinstance(data, Iterable):
        raise DataError(f"{name} is a {type(data).__name__}; expected a file or a list of texts.")
    features = getattr(data, "features", None)
    return (_with_names(features, row) for row in data) if features else data


def _with_names(feature: Any, cell: Any) -> Any:
    """A dataset numbers its classes in its own order, which need not be the model's."""
    if isinstance(cell, dict) and isinstance(feature, Mapping):
        return {key: _with_names(feature.get(key), item) for key, item in cell.items()}
    if isinstance(cell, list) and hasattr(feature, "feature"):
        return [_with_names(feature.feature, item) for item in cell]
    if not (hasattr(feature, "int2str") and isinstance(cell, int)):
        return cell
    if cell < 0:  # As a test split hides its labels.
        return None
    named = ClassName(feature.int2str(cell))
    named.number = cell
    return named
