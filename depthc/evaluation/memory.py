"""Peak memory of serving a model: a fresh process that loads it and answers the given batches."""

from __future__ import annotations

import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import psutil

from depthc.errors import BackendError
from depthc.runtime.loader import load

_POLL_SECONDS = 0.005


def peak_memory(
    model: Path, feed: Mapping[str, np.ndarray], threads: int | None, engine: str | None
) -> int:
    """Resident bytes. Sampled from outside, as a child's own peak starts at its parent's."""
    with tempfile.TemporaryDirectory() as folder:
        inputs = Path(folder, "inputs.npz")
        np.savez(inputs, allow_pickle=False, **feed)
        arguments = map(str, (model, inputs, threads or 0, engine or ""))
        command = [sys.executable, "-m", __name__, *arguments]
        child, peak = psutil.Popen(command, stdin=subprocess.DEVNULL), 0
        while child.poll() is None:
            time.sleep(_POLL_SECONDS)
            with contextlib.suppress(psutil.NoSuchProcess):
                peak = max(peak, child.memory_info().rss)
    if child.returncode:
        raise BackendError(
            f"Measuring the memory of {model} failed with status {child.returncode}."
        )
    return peak


if __name__ == "__main__":
    engine = load(sys.argv[1], threads=int(sys.argv[3]) or None, engine=sys.argv[4] or None).engine
    with np.load(sys.argv[2]) as arrays:
        engine.run(dict(arrays))
    time.sleep(10 * _POLL_SECONDS)  # So that the last allocation is seen.
