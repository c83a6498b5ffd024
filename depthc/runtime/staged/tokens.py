"""A language model's call. Its rows are the places of the grid, and it keeps a cache."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np

from depthc.runtime.signature import KEEP_INPUT, PROMPT_ROUTE_INPUT
from depthc.runtime.staged import schedule as names
from depthc.runtime.staged.call import Call, rounded
from depthc.runtime.staged.schedule import Schedule, Stages, Step

_LEAST_ROUNDED_PAST = 64


def new_cache(stages: Stages, schedule: Schedule, rows: int, capacity: int) -> list[Any]:
    """By column first, so that the past and the new entries are each one stretch of memory.

    Column 0 stays blank, which spares an engine an empty past.
    """
    columns = _past_size(stages, 1 + capacity)
    return [stages.zeros([columns, rows, *slot.shape], slot.dtype) for slot in schedule.slots or ()]


class TokenCall(Call):
    def __init__(
        self,
        stages: Stages,
        schedule: Schedule,
        feed: Mapping[str, np.ndarray],
        cache: Sequence[Any],
    ) -> None:
        ids, real = feed["input_ids"], feed["attention_mask"] != 0
        length = ids.shape[1]
        self.first = 1 + real.shape[1] - length  # The column of the first new entry.
        self.past = _past_size(stages, self.first)
        positions = np.where(real, real.cumsum(1) - 1, names.UNSEEN).astype(np.int32)
        earlier = np.full((len(ids), self.past), names.UNSEEN, np.int32)
        earlier[:, 1 : self.first] = positions[:, :-length]
        self.real, self.given = real[:, -length:], feed.get(PROMPT_ROUTE_INPUT)
        grid = np.arange(ids.size, dtype=np.int32).reshape(ids.shape)
        values = {
            names.INPUT.format(0): (ids * self.real).reshape(-1, 1),
            names.INPUT.format(1): (positions[:, -length:] * self.real).reshape(-1, 1),
            names.POSITIONS: positions[:, -length:],
            names.PAST_POSITIONS: earlier,
            names.MASK: self.real,
            names.GRID: grid,
            names.KEPT: grid[:, -int(feed.get(KEEP_INPUT, 0)) :],
            names.GIVEN_ROUTE: self.given,
        }
        super().__init__(stages, schedule, values, ids.size)
        self.active = grid[self.real]
        self.cache, self.slot = cache, 0

    def take(self, place: str, step: Step) -> None:
        if step.by_prompt and self.given is not None:
            self.repeat(step, self.given[self._owners, len(self.route)])
        else:
            super().take(place, step)

    def answer(self, place: str, step: Step) -> None:
        """The head answers for every token, wherever it stopped."""
        self._read(place, step)
        self.answers = self._outputs()

    def scores(self, place: str, step: Step) -> np.ndarray:
        if not step.by_prompt:
            return super().scores(place, step)
        self.launch(step.reader)
        return self._fetch(names.SCORES)[self._owners]

    def turn(self, step: Step, rows: np.ndarray) -> None:
        assert step.stage is not None
        stage, after = self.schedule.stages[step.stage], self.slot
        if names.AMONG_ROWS in stage.inputs:
            self.values[names.AMONG_ROWS] = np.zeros(self.count, np.int32)
            self.values[names.AMONG_ROWS][rows] = np.arange(len(rows))
        if len(rows) or step.idle is None:
            super().turn(step, rows)
        else:
            self.launch(step.idle)
        self.slot = after + stage.slots

    def launch(self, number: int | None) -> None:
        assert number is not None
        slots = self.cache[self.slot : self.slot + self.schedule.stages[number].slots]
        self.values.update((names.PAST.format(n), s[: self.past]) for n, s in enumerate(slots))
        super().launch(number)
        for visit, slot in enumerate(slots):
            slot[self.first : self.first + self.real.shape[1]] = self.values[
                names.NEW.format(visit)
            ]

    @property
    def _owners(self) -> np.ndarray:
        return self.active // self.real.shape[1]


def _past_size(stages: Stages, columns: int) -> int:
    least = _LEAST_ROUNDED_PAST
    return least * rounded(-(-columns // least)) if stages.rounds_sizes else columns
