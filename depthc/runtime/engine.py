"""The interface between the runtime and a backend, and ONNX Runtime behind it."""

from __future__ import annotations

from pathlib import Path
from typing import Mapping, Protocol

import numpy as np
import onnxruntime

from depthc.errors import BackendError, InputError, summary_of

MAX_THREADS = 1024


class Engine(Protocol):
    def run(self, feed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Every output, by name."""


def check_threads(threads: int | None) -> None:
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= MAX_THREADS):
        raise BackendError(f"threads must be from 1 to {MAX_THREADS}; found {threads!r}.")


def session_options(threads: int | None) -> onnxruntime.SessionOptions:
    check_threads(threads)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or 0
    options.log_severity_level = 4  # Failures reach the user as our errors.
    # Otherwise idle threads spin after a call, and slow whatever the process does next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


class OnnxRuntimeEngine:
    def __init__(self, path: Path, threads: int | None = None) -> None:
        options = session_options(threads)
        try:
            self.session = onnxruntime.InferenceSession(
                str(path), options, providers=["CPUExecutionProvider"]
            )
        except Exception as error:
            raise BackendError(
                f"ONNX Runtime {onnxruntime.__version__} cannot load {path} ({summary_of(error)})."
            ) from error
        self._outputs = [output.name for output in self.session.get_outputs()]

    def run(self, feed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        try:
            return dict(zip(self._outputs, self.session.run(self._outputs, feed)))
        except Exception as error:
            raise InputError(
                f"The model failed on these inputs ({summary_of(error)}). Check that the token "
                "ids come from its own tokenizer."
            ) from error
