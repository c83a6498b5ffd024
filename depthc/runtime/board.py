"""What a board says of itself: its power mode, its clocks and its temperatures."""

from __future__ import annotations

import contextlib
import os
import platform
import subprocess
from pathlib import Path
from typing import Any

import numpy as np

_GPU_FIELDS = "name,driver_version,clocks.sm,clocks.mem,power.limit,temperature.gpu"
_CLOCKS = "class/devfreq/*/cur_freq", "devices/system/cpu/cpu[0-9]*/cpufreq/scaling_cur_freq"


def describe_board(system: Path = Path("/sys")) -> dict[str, Any]:
    """Whatever it does not give is None, or is left out."""
    zones = sorted(system.glob("class/thermal/thermal_zone*"))
    return {
        "cpu": _text(system / "firmware/devicetree/base/model") or platform.machine(),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "numpy": np.__version__,
        "power_mode": _output("nvpmodel", "-q"),
        "gpu": _output("nvidia-smi", f"--query-gpu={_GPU_FIELDS}", "--format=csv"),
        "clocks_mhz": {
            **_numbers({p.parent.name: p for p in system.glob(_CLOCKS[0])}, 1e6),
            **_numbers({p.parent.parent.name: p for p in system.glob(_CLOCKS[1])}, 1e3),
        },
        "temperatures_c": _numbers({_text(z / "type") or z.name: z / "temp" for z in zones}, 1e3),
    }


def _numbers(files: dict[str, Path], unit: float) -> dict[str, float]:
    texts = {name: _text(path) or "" for name, path in sorted(files.items())}
    return {name: int(text) / unit for name, text in texts.items() if text.lstrip("-").isdigit()}


def _text(path: Path) -> str | None:
    with contextlib.suppress(OSError, TypeError):  # A sensor that is off gives None to the codec.
        return path.read_text(errors="replace").strip("\0\n ")
    return None


def _output(*command: str) -> str | None:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(
            command, capture_output=True, text=True, timeout=10, check=True
        ).stdout.strip()
    return None
