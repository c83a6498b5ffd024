"""A bundle's inputs, and the outputs that they gave where it was made."""

from __future__ import annotations

import itertools
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Dict

import numpy as np

from depthc.errors import ArtifactError, summary_of
from depthc.runtime.model import CompiledModel
from depthc.runtime.signature import KEEP_INPUT, PROMPT_ROUTE_INPUT, ROUTE_OUTPUT

Arrays = Dict[str, np.ndarray]

_FILE = "samples.npz"


@dataclass(frozen=True)
class Samples:
    feeds: list[Arrays]  # In order of batch size.
    expected: list[Arrays]
    mean_blocks: float

    def by_batch_size(self) -> list[list[Arrays]]:
        groups = itertools.groupby(self.feeds, lambda feed: len(next(iter(feed.values()))))
        return [list(feeds) for _, feeds in groups]

    def write(self, folder: Path) -> None:
        arrays: Any = {
            f"{part}.{number}.{name}": array
            for part, calls in (("feeds", self.feeds), ("expected", self.expected))
            for number, call in enumerate(calls)
            for name, array in call.items()
        }
        np.savez_compressed(folder / _FILE, mean_blocks=self.mean_blocks, **arrays)

    @classmethod
    def read(cls, folder: Path) -> Samples:
        parts: dict[str, dict[str, Arrays]] = {"feeds": {}, "expected": {}}
        try:
            with np.load(folder / _FILE, allow_pickle=False) as stored:
                for key in stored.files[1:]:
                    part, number, name = key.split(".", 2)
                    parts[part].setdefault(number, {})[name] = stored[key]
                blocks = float(stored["mean_blocks"])
        except (OSError, ValueError, KeyError, zipfile.BadZipFile) as error:
            raise ArtifactError(f"{folder / _FILE} is damaged ({summary_of(error)}).") from error
        return cls(list(parts["feeds"].values()), list(parts["expected"].values()), blocks)


def sample_outputs(model: CompiledModel, engine: Any, feed: Arrays) -> Arrays:
    """A language model's are those of its last step, once its cache holds the rest of the feed."""
    if model.manifest.language is None:
        return engine.run(feed)
    ids, mask = feed["input_ids"], feed["attention_mask"]
    cached, more = engine.with_cache(*ids.shape), {KEEP_INPUT: np.array(1)}
    first = cached.run(
        {"input_ids": ids[:, :-1].copy(), "attention_mask": mask[:, :-1].copy(), **more}
    )
    if model.manifest.language.routes_by_prompt:
        more[PROMPT_ROUTE_INPUT] = first[ROUTE_OUTPUT][:, -1].copy()
    last = cached.run({"input_ids": ids[:, -1:].copy(), "attention_mask": mask, **more})
    if ROUTE_OUTPUT in last:  # An earlier token's route changes this one's answer too.
        last[ROUTE_OUTPUT] = np.hstack([first[ROUTE_OUTPUT], last[ROUTE_OUTPUT]])
    return last
