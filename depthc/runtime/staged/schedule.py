"""What a staged artifact tells its dispatcher."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Mapping, Protocol, Sequence

import numpy as np

from depthc.runtime.typed import from_json

SCHEDULE_FILE = "stages.json"

# What stages read and give, besides the model's side inputs. A graph's output has the suffix.
HIDDEN, MASK, SCORES = "hidden", "mask", "scores"
INPUT, OUTPUT, EARLIER = "input_{}", "output_{}", "earlier_{}"
ROWS, ACTIVE = "rows", "active"  # Those that take a span, and those that have not left.
ROUTE, GIVEN_ROUTE = "route", "given_route"  # In the single graph.
RESULT_SUFFIX = "_out"

# A language model's. Its rows are the places of a call's grid, padding included.
POSITIONS, PAST_POSITIONS = "positions", "past_positions"
AMONG_ROWS, KEPT, GRID = "among_rows", "kept", "grid"
PAST, NEW = "past_{}", "new_{}"
UNSEEN = 1 << 22  # As the position of padding: no token lies after it.


@dataclass(frozen=True)
class Port:
    dtype: str
    shape: list[Any]  # Numbers, and names from the schedule's sizes.


@dataclass(frozen=True)
class Stage:
    file: str
    inputs: dict[str, Port]
    outputs: list[str]
    reads: dict[str, list[int]]  # For each step that it decides, by number: its span of SCORES.
    slots: int = 0  # Visits that leave keys.


@dataclass(frozen=True)
class Step:
    op: str  # "run", "skip", "route", "loop", "exit", "leave" or "head".
    stage: int | None = None  # Runs its blocks.
    reader: int | None = None  # Decides it, if the last stage to run did not.
    idle: int | None = None  # Leaves keys, for a turn that no token takes.
    cap: int = 1
    threshold: float = 0
    by_prompt: bool = False


@dataclass(frozen=True)
class Schedule:
    stages: list[Stage]
    steps: list[Step]
    sizes: dict[str, list[int]]  # The least, the usual and the most.
    precision: str
    slots: list[Port] | None  # A language model's cache: one token's entry in each slot.
    tables: dict[str, int]  # For an input of ids, the rows of the table that it looks up.
    probe: int  # A stage that does next to nothing, to time a round trip with.
    single: int | None = None  # The whole program for one row, with If and Loop.
    routes_tokens: bool = False  # Whether, with no cache, its rows are the places of a grid.

    def write(self, folder: Path) -> None:
        (folder / SCHEDULE_FILE).write_text(json.dumps(asdict(self)), encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> Schedule:
        return from_json(cls, json.loads((folder / SCHEDULE_FILE).read_bytes()))

    def shapes(self, port: Port) -> list[list[int]]:
        """The least, the usual and the most."""
        return [
            [self.sizes[n][i] if isinstance(n, str) else n for n in port.shape] for i in range(3)
        ]


class Stages(Protocol):
    """An engine. Its tensors stay where it computes, and can be sliced on their first axis."""

    name: str
    rounds_sizes: bool  # Whether each new shape has a cost, so that few should be used.

    def prepare(self, numbers: Sequence[int]) -> None:
        """Does the slow work that these stages need before their first run."""

    def run(self, number: int, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """Takes its own tensors or arrays. A result lasts until the next of that name."""

    def fetch(self, tensor: Any) -> np.ndarray:
        """Waits for it, and gives a copy."""

    def zeros(self, shape: Sequence[int], dtype: str) -> Any: ...
