"""For a model that takes its path as an input."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any, Mapping

import numpy as np

from depthc.errors import InputError
from depthc.runtime.engine import Engine
from depthc.runtime.manifest import Manifest
from depthc.runtime.signature import PATH_INPUT
from depthc.spans import format_blocks, parse_blocks


@dataclass(frozen=True)
class OnPath:
    """An engine that adds the paths to every call."""

    engine: Any
    paths: np.ndarray

    def run(self, feed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        rows = len(next(array for array in feed.values() if array.ndim))
        if len(self.paths) not in (1, rows):
            raise InputError(f"There are {len(self.paths)} paths for {rows} rows; give one each.")
        return self.engine.run({**feed, PATH_INPUT: self.paths})

    def with_cache(self, rows: int, capacity: int) -> Engine:
        return OnPath(self.engine.with_cache(rows, capacity), self.paths)


def read_paths(manifest: Manifest, given: Any, *, per_row: bool) -> np.ndarray:
    """From a chain's text or a list of blocks, or with `per_row` from a list of those too."""
    if manifest.sweeps is None:
        raise InputError("This model's path is not an input. Compile it with AnyPath (--any-path).")
    try:
        several = not isinstance(given, str) and all(hasattr(item, "__len__") for item in given)
        paths = [_blocks(path) for path in (given if several and len(given) else [given])]
    except TypeError as error:
        raise InputError(
            f"A path is a chain's text or a list of blocks; found {given!r:.60}."
        ) from error
    if len(paths) > 1 and not per_row:
        raise InputError("Texts take one path for all. For one a row, call the model on tensors.")
    padded = np.full((len(paths), max(map(len, paths))), -1, np.int64)
    for row, path in zip(padded, paths):
        _check(manifest.source.block_count, manifest.sweeps, path)
        row[: len(path)] = path
    return padded


def _blocks(path: Any) -> list[int]:
    return parse_blocks(path) if isinstance(path, str) else list(map(operator.index, path))


def _check(block_count: int, sweeps: int, path: list[int]) -> None:
    if not path or not all(0 <= block < block_count for block in path):
        raise InputError(f"The path is {path!s:.60}; expected blocks from 0 to {block_count - 1}.")
    returns = sum(map(operator.ge, path, path[1:]))
    if returns >= sweeps:
        raise InputError(
            f"The path {format_blocks(path):.60} turns back {returns} times, and the model takes "
            f"{sweeps - 1}. Compile it with AnyPath({returns})."
        )
