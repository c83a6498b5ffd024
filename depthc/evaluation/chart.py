"""The report's chart of quality against measured latency."""

from __future__ import annotations

import base64
import io
from collections.abc import Mapping
from typing import Any


def curve_chart(found: Mapping[str, Any]) -> str | None:
    """As SVG in base64. None unless some points were timed."""
    points = sorted((p for p in found.get("curve", ()) if "mean_ms" in p), key=lambda p: p["point"])
    if not points:
        return None
    from matplotlib.figure import Figure  # It takes half a second to import.

    promise, holdout = found["promise"], found["holdout"]
    key, name = ("agreement",) * 2 if promise["max_drop"] is None else ("score", holdout["metric"])
    floor = promise["min_agreement"] or holdout["original_score"] - promise["max_drop"]
    figure = Figure((7, 3.2), layout="constrained")
    axes = figure.add_subplot(
        xlabel=f"measured ms for a batch of {found['batch_size']}", ylabel=f"{name}, %"
    )
    places = [(point["mean_ms"], 100 * point[key]) for point in points]
    axes.plot(*zip(*places, strict=True), "o-", color="#4a6fa5")
    axes.axhline(100 * floor, linestyle="--", color="#b3261e", label="the promise")
    for point, place in zip(points, places, strict=True):
        label = f"point {point['point']}" if point["point"] else "dense"
        axes.annotate(
            label,
            place,
            (0, 10 if point["point"] else -16),
            textcoords="offset points",
            ha="center",
        )
        if point["point"] == found["point"]:
            axes.plot(*place, "*", markersize=17, color="#1b7f3b", label="chosen")
    axes.margins(0.12, 0.25)
    axes.set_xlim(left=0)
    axes.legend(loc="lower right")
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return base64.b64encode(file.getvalue()).decode()
