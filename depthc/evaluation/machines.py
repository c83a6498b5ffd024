"""Reads the benchmarks of one artifact from several machines, for its report."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from depthc.errors import DataError, summary_of
from depthc.evaluation.wording import quality_text
from depthc.runtime.manifest import Manifest

_CONDITIONS = (
    "power_mode",
    "gpu",
    "clocks_mhz",
    "temperatures_c",
    "cores",
    "threads",
    "python",
    "onnxruntime",
)
_LOWERINGS = {"compiled": "compiled", "single": "compiled, in one engine", "dense": "dense"}


@dataclass(frozen=True)
class Machine:
    name: str
    conditions: dict[str, Any]
    verdict: str | None
    timings: list[tuple[str, ...]]  # The batch size, the model, its speed and its gain.

    @classmethod
    def read(cls, path: Path, manifest: Manifest) -> Machine:
        """From `depthc bench --json`, or from a bundle."""
        try:
            found = json.loads(path.read_bytes())
            where, timed = found["environment"], found["artifact"]
            machine = cls(
                " on ".join(map(str, filter(None, [where["engine"], where["cpu"]]))),
                {name: where[name] for name in _CONDITIONS if where.get(name)},
                _verdict(found),
                [row for timing in found["latency"] for row in _rows(timing)],
            )
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise DataError(
                f"{path} is no benchmark ({summary_of(error)}). Expected the JSON from a bundle, "
                "or from depthc bench --json."
            ) from error
        if timed != manifest.identity:
            raise DataError(f"{path} is a benchmark of another artifact.")
        return machine


def _verdict(found: Mapping[str, Any]) -> str | None:
    if "verified" in found:
        return "Its outputs were verified." if found["verified"] else "Its outputs were WRONG."
    quality, promise = (found.get("quality") or {}).get("compiled", {}), found.get("promise")
    lines = [f"The promise, on its data: {promise['verdict']}."] if promise else []
    lines += [f"On {quality['rows']:,} rows: {quality_text(quality)}."] if "rows" in quality else []
    return " ".join([*lines, *found.get("failures", ())]) or None


def _rows(timing: Mapping[str, Any]) -> Iterator[tuple[str, ...]]:
    for phase in [phase for phase in ("prefill", "decode") if phase in timing] or [""]:
        part = timing[phase] if phase else timing
        for name in (name for name in _LOWERINGS if name in part):
            if phase:
                speed = f"{phase}: {part[name]['median']:,.0f} tokens/s"
            else:
                p50, p95 = (part[name][key]["median"] for key in ("p50_ms", "p95_ms"))
                speed = f"p50 {p50:,.2f} ms, p95 {p95:,.2f} ms"
            gained = name == "compiled" and "speedup" in part
            gain = f"{part['speedup']['median']:.2f}x" if gained else ""
            yield str(timing["batch_size"]), _LOWERINGS[name], speed, gain
