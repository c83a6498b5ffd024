"""A call of a model without a cache whose tokens take routes of their own."""

from __future__ import annotations

from typing import Any

import numpy as np

from depthc.runtime.staged import schedule as names
from depthc.runtime.staged.call import Call
from depthc.runtime.staged.schedule import Schedule, Stages, Step


class GridCall(Call):
    """Its rows are the places of the grid. `real` marks those that are not padding."""

    def __init__(
        self, stages: Stages, schedule: Schedule, values: dict[str, Any], real: np.ndarray | None
    ) -> None:
        super().__init__(stages, schedule, values, 0)
        self.real = real

    def finish(self) -> None:
        first, *later = self.schedule.steps
        self.launch(first.stage)  # Only the embedding knows how many patches an image has.
        self.grid = tuple(self.values[names.HIDDEN].shape[:2])
        real = np.ones(self.grid, bool) if self.real is None else self.real
        self.count, self.active = real.size, np.flatnonzero(real).astype(np.int32)
        for place, step in enumerate(later, start=1):
            self.take(str(place), step)
        if any(step.op == "exit" for step in later):
            self.answers = [a.reshape(*self.grid, *a.shape[2:]) for a in self.answers]

    def answer(self, place: str, step: Step) -> None:
        if self.answers:
            return super().answer(place, step)
        self._read(place, step)  # For every token, whether or not any is still running.
        self.answers = self._outputs()
        return None
