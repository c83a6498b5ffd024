"""Stages on ONNX Runtime's CPU engine, so that an artifact for a GPU can be checked without one."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Mapping, Sequence

import numpy as np

from depthc.runtime.engine import blaming_the_inputs, open_session
from depthc.runtime.staged.schedule import Schedule


class OnnxRuntimeStages:
    name = "ONNX Runtime on the CPU"
    rounds_sizes = False

    def __init__(self, folder: Path, schedule: Schedule, threads: int | None) -> None:
        self.folder, self.schedule, self.threads = folder, schedule, threads
        self._sessions: dict[int, Any] = {}

    def prepare(self, numbers: Sequence[int]) -> None:
        for number in set(numbers) - self._sessions.keys():
            path = self.folder / self.schedule.stages[number].file
            self._sessions[number] = open_session(path, self.threads, shares_memory=True)

    def run(self, number: int, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        stage = self.schedule.stages[number]
        feed = {name: np.asarray(inputs[name], port.dtype) for name, port in stage.inputs.items()}
        with blaming_the_inputs():
            return dict(zip(stage.outputs, self._sessions[number].run(None, feed)))

    def fetch(self, tensor: Any) -> np.ndarray:
        return tensor

    def zeros(self, shape: Sequence[int], dtype: str) -> Any:
        return np.zeros(shape, dtype)
