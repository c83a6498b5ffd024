"""The interface between the runtime and a backend, and ONNX Runtime behind it."""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path
from typing import Any, Iterator, Mapping, Protocol

import numpy as np

from depthc.errors import BackendError, InputError, summary_of
from depthc.runtime.signature import PAST_INPUT, PRESENT_OUTPUT

MAX_THREADS = 1024

_PRESENT = PRESENT_OUTPUT.partition("{")[0]


class Engine(Protocol):
    def run(self, feed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Every output but the cache, by name."""


class LanguageEngine(Engine, Protocol):
    def with_cache(self, rows: int, capacity: int) -> Engine:
        """An engine whose calls go on from each other, up to `capacity` columns in all."""


def check_threads(threads: int | None) -> None:
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= MAX_THREADS):
        raise BackendError(f"threads must be from 1 to {MAX_THREADS}; found {threads!r}.")


def session_options(threads: int | None) -> Any:
    import onnxruntime  # A board may have TensorRT alone.

    check_threads(threads)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or 0
    options.log_severity_level = 4  # Failures reach the user as our errors.
    # Otherwise idle threads spin after a call, and slow whatever the process does next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def open_session(path: Path, threads: int | None, shares_memory: bool = False) -> Any:
    """Sessions that run in turn can share one pool of memory to work in."""
    import onnxruntime

    options = session_options(threads)
    if shares_memory:
        _make_shared_pool()
        options.add_session_config_entry("session.use_env_allocators", "1")
    try:
        return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise BackendError(
            f"ONNX Runtime {onnxruntime.__version__} cannot load {path} ({summary_of(error)})."
        ) from error


@functools.lru_cache(maxsize=None)
def _make_shared_pool() -> None:
    import onnxruntime as ort

    place = "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
    ort.create_and_register_allocator(ort.OrtMemoryInfo(*place), ort.OrtArenaCfg({}))


class OnnxRuntimeEngine:
    def __init__(self, path: Path, threads: int | None = None) -> None:
        self.session = open_session(path, threads)
        outputs = self.session.get_outputs()
        self._slots = {o.name: o.shape for o in outputs if o.name.startswith(_PRESENT)}
        self._outputs = [output.name for output in outputs if output.name not in self._slots]

    def run(self, feed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        with blaming_the_inputs():
            return dict(zip(self._outputs, self.session.run(self._outputs, feed)))

    def with_cache(self, rows: int, capacity: int) -> Engine:
        # The system commits a page of zeros only once a token is written to it.
        buffers = {
            name: np.zeros((rows, heads, capacity, size), np.float32)
            for name, (_, heads, _, size) in self._slots.items()
        }
        return _Bound(self.session, self._outputs, buffers)


class _Bound:
    """A session with each slot's input and output bound to one buffer."""

    def __init__(self, session: Any, outputs: list[str], buffers: dict[str, np.ndarray]) -> None:
        import onnxruntime

        self.as_value = onnxruntime.OrtValue.ortvalue_from_numpy
        self.session = session
        self.outputs = outputs
        self.buffers = buffers
        self.binding = session.io_binding()
        for name in outputs:  # So that they come first among the results.
            self.binding.bind_output(name)
        for name, buffer in buffers.items():
            value = self.as_value(buffer)
            self.binding.bind_ortvalue_input(PAST_INPUT.format(*name.split(".")[1:]), value)
            self.binding.bind_ortvalue_output(name, value)

    def run(self, feed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        for name, array in feed.items():
            self.binding.bind_ortvalue_input(name, self.as_value(array))
        for name in self.outputs:  # Or the last call's shapes would be expected.
            self.binding.bind_output(name)
        with blaming_the_inputs():
            self.session.run_with_iobinding(self.binding)
        results = self.binding.get_outputs_as_ortvaluevector()
        return {name: results[index].numpy() for index, name in enumerate(self.outputs)}


@contextlib.contextmanager
def blaming_the_inputs() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(
            f"The model failed on these inputs ({summary_of(error)}). Check that the token "
            "ids come from its own tokenizer."
        ) from error
