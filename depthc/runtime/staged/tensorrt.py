"""Stages on TensorRT 8.5, 10 or 11."""

from __future__ import annotations

import hashlib
import sys
from functools import cached_property
from pathlib import Path
from typing import Any, Mapping, Sequence

import numpy as np

from depthc.errors import BackendError
from depthc.runtime.manifest import WEIGHTS_FILE
from depthc.runtime.staged.building import build_engine, cached_engine, import_tensorrt
from depthc.runtime.staged.cuda import DeviceArray, Gpu, Memory, size_of
from depthc.runtime.staged.schedule import RESULT_SUFFIX, Schedule

# TensorRT's own table needs a name that numpy 1.24 dropped.
_DTYPES = {"FLOAT": "float32", "HALF": "float16", "INT32": "int32", "BOOL": "bool"}


class TensorRtStages:
    rounds_sizes = False

    def __init__(self, folder: Path, schedule: Schedule) -> None:
        self.folder, self.schedule = folder, schedule
        self.gpu, self.trt = Gpu(), import_tensorrt()
        self.name = f"TensorRT {self.trt.__version__} on {self.gpu.description}"
        self.logger = self.trt.Logger(self.trt.Logger.ERROR)
        self.runtime = self.trt.Runtime(self.logger)
        self._engines: dict[int, Any] = {}
        self._contexts: dict[int, Any] = {}
        self._buffers: dict[Any, Memory] = {}

    def prepare(self, numbers: Sequence[int]) -> None:
        self.gpu.enter()
        if missing := [number for number in numbers if number not in self._contexts]:
            self._engines.update((number, self._engine(number)) for number in missing)
            # Stages run one after another, so they can share the memory that they work in.
            work = self._memory("work", max(map(_work_size, self._engines.values())))
            self._contexts.update((n, self._context(self._engines[n])) for n in missing)
            for context in self._contexts.values():
                context.device_memory = work.address

    def run(self, number: int, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        stage, context = self.schedule.stages[number], self._contexts[number]
        for name, port in stage.inputs.items():
            tensor = inputs[name]
            if isinstance(tensor, np.ndarray):
                tensor = self._array(("upload", name), tensor.shape, port.dtype).upload(tensor)
            if not context.set_input_shape(name, tuple(tensor.shape)):
                least, _, most = self.schedule.shapes(port)
                raise BackendError(f"{name} is {list(tensor.shape)}, outside {least} to {most}.")
            context.set_tensor_address(name, tensor.address)
        outputs = {}
        for name in stage.outputs:
            own = name + RESULT_SUFFIX
            # An output may not lie where an input does, so the stream swaps between two buffers.
            other = getattr(inputs.get(name), "memory", False) is self._buffers.get((name, False))
            dtype = _DTYPES[self._engines[number].get_tensor_dtype(own).name]
            outputs[name] = self._array((name, other), tuple(context.get_tensor_shape(own)), dtype)
            context.set_tensor_address(own, outputs[name].address)
        if not context.execute_async_v3(self.gpu.stream.value):
            raise BackendError(f"TensorRT failed to run {stage.file}; its log above says why.")
        return outputs

    def fetch(self, tensor: Any) -> np.ndarray:
        return tensor.download()

    def zeros(self, shape: Sequence[int], dtype: str) -> Any:
        self.gpu.enter()
        return DeviceArray(self.gpu.allocate(size_of(shape, dtype)), shape, np.dtype(dtype)).clear()

    def _engine(self, number: int) -> Any:
        stage = self.schedule.stages[number]

        def build() -> bytes:
            print(f"Building {stage.file} for {self.name}, once.", file=sys.stderr)
            return build_engine(self.trt, self.logger, self.folder, self.schedule, stage)

        identity = self._weights, _digest(self.folder / stage.file), self.schedule.sizes, self.name
        return cached_engine(identity, build, self.runtime.deserialize_cuda_engine)

    @cached_property
    def _weights(self) -> str:
        return _digest(self.folder / WEIGHTS_FILE)

    def _context(self, engine: Any) -> Any:
        if strategies := getattr(self.trt, "ExecutionContextAllocationStrategy", None):
            context = engine.create_execution_context(strategies.USER_MANAGED)
        else:
            context = engine.create_execution_context_without_device_memory()
        if context is None:
            raise BackendError("TensorRT cannot start an engine; its log above says why.")
        return context

    def _array(self, key: Any, shape: Sequence[int], dtype: str) -> DeviceArray:
        return DeviceArray(self._memory(key, size_of(shape, dtype)), shape, np.dtype(dtype))

    def _memory(self, key: Any, size: int) -> Memory:
        if key not in self._buffers or self._buffers[key].size < size:
            self._buffers[key] = self.gpu.allocate(size)
        return self._buffers[key]


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def _work_size(engine: Any) -> int:
    newer = getattr(engine, "device_memory_size_v2", None)
    return engine.device_memory_size if newer is None else newer
