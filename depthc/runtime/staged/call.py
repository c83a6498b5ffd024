"""One call's way through the schedule: reads the gates, chooses rows, and runs loops."""

from __future__ import annotations

from typing import Any

import numpy as np

from depthc.runtime.staged import schedule as names
from depthc.runtime.staged.schedule import Schedule, Stages, Step

_SIZES_A_DOUBLING = 8


def rounded(size: int) -> int:
    """Up, by less than an eighth."""
    step = max(1, (1 << (size - 1).bit_length()) // (2 * _SIZES_A_DOUBLING))
    return -(-size // step) * step


class Call:
    """Only scores and answers come to the host. The stream stays on the device."""

    def __init__(
        self, stages: Stages, schedule: Schedule, values: dict[str, Any], count: int
    ) -> None:
        self.stages, self.schedule, self.values, self.count = stages, schedule, values, count
        self.grid: tuple[int, ...] = (count,)  # How its rows are laid out.
        self.active = np.arange(count, dtype=np.int32)
        self.answers: list[np.ndarray] = []
        self.route: list[np.ndarray] = []
        self.round_trips = 0
        self._earlier: list[np.ndarray] = []
        self._reading = schedule.stages[0]  # The stage whose scores are of the present stream.
        self._table: np.ndarray | None = None

    def finish(self) -> None:
        for place, step in enumerate(self.schedule.steps):
            self.take(str(place), step)

    def one_row(self, number: int) -> None:
        """All of it in one graph."""
        self.launch(number)
        self.answers = self._outputs()
        if names.ROUTE in self.values:
            self.route = list(self._fetch(names.ROUTE).astype(np.int64)[:, None])

    def take(self, place: str, step: Step) -> None:
        if step.op == "run":
            self.turn(step, self.active)
        elif step.op == "skip":
            self.repeat(step, self.scores(place, step)[:, 0] > 0)
        elif step.op == "route":
            self.repeat(step, self.scores(place, step).argmax(1))
        elif step.op == "loop":
            self.loop(place, step)
        elif step.op == "head":
            self.answer(place, step)
        else:
            self.leave(place, step)

    def loop(self, place: str, step: Step) -> None:
        going, turns = np.ones(len(self.active), bool), np.zeros(len(self.active), np.int64)
        for turn in range(1, 1 + step.cap):
            self.turn(step, self.active[going])
            turns += going
            if turn < step.cap and going.any():
                going &= self.scores(place, step)[:, 0] > 0
        self._record(turns)

    def leave(self, place: str, step: Step) -> None:
        leaves = self.scores(place, step)[:, 0] > np.float32(step.threshold)
        if step.op == "exit":
            self.answer(place, step)
            self._earlier.insert(0, self.answers[0].copy())
            self.values.update((names.EARLIER.format(n), a) for n, a in enumerate(self._earlier))
        self._record(leaves)
        self.active = self.active[~leaves]

    def answer(self, place: str, step: Step) -> None:
        if not len(self.active):
            return
        self._read(place, step)
        found = self._outputs()
        for whole, own in zip(self.answers, found):
            whole[self.active] = own[: len(self.active)]
        self.answers = self.answers or found

    def repeat(self, step: Step, turns: np.ndarray) -> None:
        for turn in range(step.cap):
            self.turn(step, self.active[turns > turn])
        self._record(turns)

    def turn(self, step: Step, rows: np.ndarray) -> None:
        if len(rows):
            self.values[names.ROWS] = self._padded(rows)
            self.launch(step.stage)

    def scores(self, place: str, step: Step) -> np.ndarray:
        """For the active rows."""
        if not len(self.active):
            return np.zeros((0, 1))
        self._read(place, step)
        if self._table is None:
            self._table = self._fetch(names.SCORES)
        rows = slice(len(self.active)) if names.ACTIVE in self._reading.inputs else self.active
        return self._table[rows, slice(*self._reading.reads[place])]

    def launch(self, number: int | None) -> None:
        assert number is not None
        stage, values = self.schedule.stages[number], self.values
        if names.ACTIVE in stage.inputs:
            values[names.ACTIVE] = self._padded(self.active)
        values.update(self.stages.run(number, {name: values[name] for name in stage.inputs}))
        if stage.reads or names.HIDDEN in stage.outputs:
            self._reading, self._table = stage, None

    def _read(self, place: str, step: Step) -> None:
        if place not in self._reading.reads:
            self.launch(step.reader)

    def _outputs(self) -> list[np.ndarray]:
        wanted = map(names.OUTPUT.format, range(len(self.values)))
        return [self.stages.fetch(self.values[name]) for name in wanted if name in self.values]

    def _fetch(self, name: str) -> np.ndarray:
        self.round_trips += 1
        return self.stages.fetch(self.values[name])

    def _padded(self, rows: np.ndarray) -> np.ndarray:
        """With the last repeated. Never to the full count, which tells an engine not to gather."""
        size = min(rounded(len(rows)), self.count - 1) if self.stages.rounds_sizes else 0
        return rows if size <= len(rows) else np.append(rows, rows[-1:].repeat(size - len(rows)))

    def _record(self, counts: np.ndarray) -> None:
        self.route.append(np.zeros(self.count, np.int64))
        self.route[-1][self.active] = counts
