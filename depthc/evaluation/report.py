"""report.json and report.html: what was compiled, what was promised, and on what evidence."""

from __future__ import annotations

import json
import os
import platform
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import jinja2
import torch

from depthc import __version__
from depthc.evaluation.chart import curve_chart
from depthc.evaluation.machines import Machine
from depthc.runtime.manifest import REPORT_FILE, Manifest
from depthc.runtime.staged.dispatcher import Dispatcher

_LIBRARIES = ("torch", "transformers", "onnxruntime")
_PAGES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "pages"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
)


def environment(threads: int | None, engine: object = None) -> dict[str, Any]:
    return {
        "engine": engine.stages.name if isinstance(engine, Dispatcher) else None,
        "cpu": torch.cpu.get_capabilities().get("cpu_name", platform.machine()),
        "cores": os.cpu_count(),
        "threads": threads,
        "python": platform.python_version(),
        **versions(),
    }


def versions() -> dict[str, str]:
    return {"depthc": __version__} | {name: metadata.version(name) for name in _LIBRARIES}


def write_report(folder: Path, manifest: Manifest, findings: dict[str, Any]) -> None:
    report = {
        "model": manifest.source.name,
        "blocks": manifest.source.block_count,
        "target": manifest.target,
        "precision": manifest.precision,
        "program": manifest.program,
        "versions": versions(),
        **findings,
    }
    (folder / REPORT_FILE).write_text(json.dumps(report, indent=1), encoding="utf-8")
    (folder / "report.html").write_text(_page(report, []), encoding="utf-8")


def joined_report(folder: Path, benchmarks: Sequence[Path]) -> str:
    """An artifact's page, with a section for each machine that it was measured on."""
    manifest = Manifest.read(folder)
    manifest.check_files(folder)
    machines = [Machine.read(path, manifest) for path in benchmarks]
    return _page(json.loads((folder / REPORT_FILE).read_bytes()), machines)


def _page(report: dict[str, Any], machines: Sequence[Machine]) -> str:
    found = report.get("budget") or report.get("training") or {}
    return render(
        "report.html", report=report, found=found, chart=curve_chart(found), machines=machines
    )


def render(page: str, **content: Any) -> str:
    return _PAGES.get_template(page).render(**content)
