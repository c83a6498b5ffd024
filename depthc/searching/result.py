"""What `depthc.search` gives, and its files."""

from __future__ import annotations

import base64
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from depthc.errors import SearchError
from depthc.evaluation.report import render
from depthc.policies.policy import Policy
from depthc.runtime.folders import staging
from depthc.runtime.manifest import REPORT_FILE
from depthc.runtime.model import CompiledModel
from depthc.searching.findings import figure_rows


@dataclass(frozen=True, repr=False)
class SearchResult:
    report: dict[str, Any]
    pareto: list[Policy]  # For all inputs together, shortest first.
    best: Policy
    paths: list[dict[str, Any]]  # For each searched input, its own best path and Pareto set.
    routers: CompiledModel | None

    def __repr__(self) -> str:
        rows = (f"{title}: {share} ({span})" for title, share, span in figure_rows(self.report))
        return "\n".join([*rows, *self.report["summary"]])

    def write(self, folder: Path) -> None:
        from depthc.searching.plots import draw  # Or every compile would import matplotlib.

        picture = draw(self.report)
        embedded = base64.b64encode(picture.encode()).decode()
        rows = figure_rows(self.report)
        files = {
            "paths.jsonl": "".join(json.dumps(line) + "\n" for line in self.paths),
            "analyses.svg": picture,
            "report.html": render("search.html", report=self.report, rows=rows, picture=embedded),
            REPORT_FILE: json.dumps(self.report, indent=1),
        }
        try:
            for name, text in files.items():
                with staging(folder / name) as staged:
                    staged.write_text(text, encoding="utf-8")
        except OSError as error:
            raise SearchError(
                f"Cannot write to {folder}: {error.strerror}. The search's work is kept, so "
                "repeat the command."
            ) from error
        for number, policy in enumerate(self.pareto):
            policy.save(folder / f"pareto-{number}.safetensors")
        self.best.save(folder / "best.safetensors")
        if self.routers is not None:
            self.routers.save(folder / "routers")
