"""A search's analyses as one picture."""

from __future__ import annotations

import io
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from depthc.searching.findings import WITH_KEY

# A level's name is the user's text, and must not be read as a formula.
_STYLE: Any = {"text.parse_math": False, "font.size": 9, "svg.hashsalt": "depthc"}


def draw(report: dict[str, Any]) -> str:
    """As SVG."""
    panels = [_depths, _rates, _entropy]
    panels += [_changes] if report["accuracy"] else []
    panels += [_level_accuracy, _level_depth] if report.get("by_level") else []
    with matplotlib.rc_context(_STYLE):
        rows = -(-len(panels) // 2)
        figure = Figure((10, 3 * rows), layout="constrained")
        if report["settings"]["reward"] == "answer-key":
            figure.suptitle("These paths were chosen with the answer key: upper bounds")
        for number, panel in enumerate(panels, start=1):
            panel(figure.add_subplot(rows, 2, number), report)
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata={"Date": None})
    return text.getvalue()


def _bars(axes: Axes, series: dict[str, Any], names: list[str] | None = None) -> None:
    width = 0.8 / len(series)
    for number, (label, heights) in enumerate(series.items()):
        places = np.arange(len(heights)) + (number + 0.5) * width - 0.4
        axes.bar(places, heights, width, label=label)
    if names is None:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    else:
        axes.set_xticks(range(len(names)), names)
    axes.margins(y=0.3)
    axes.legend(frameon=False, ncols=2, loc="upper left")


def _depths(axes: Axes, report: dict[str, Any]) -> None:
    usage = report["usage"]
    _bars(axes, {"depth": usage["depths"], "unique depth": usage["unique_depths"]})
    axes.axvline(report["blocks"], color="grey", linestyle=":")
    axes.set(
        title="Depth of the chosen paths (dotted: untouched)", xlabel="blocks", ylabel="inputs"
    )


def _rates(axes: Axes, report: dict[str, Any]) -> None:
    usage = report["usage"]
    _bars(axes, {"skipped": usage["skip_rate"], "repeated": usage["repeat_rate"]})
    axes.set(title="Skips and repeats", xlabel="block", ylabel="share of inputs")


def _entropy(axes: Axes, report: dict[str, Any]) -> None:
    usage = report["usage"]
    bars = axes.barh(["ln N: even use", "found"], [usage["most_entropy"], usage["entropy"]])
    axes.bar_label(bars, fmt="%.2f", label_type="center", color="white")
    axes.set(title="Entropy of the blocks' use", xlabel="nats")


def _changes(axes: Axes, report: dict[str, Any]) -> None:
    changes = report["changes"]
    series = {
        label: [change[key] for change in changes.values()]
        for label, key in (("all", "inputs"), ("with a shorter path", "shorter"))
    }
    _bars(axes, series, [name.replace("_", " ") for name in changes])
    axes.set(title="From the untouched path to the chosen one", ylabel="inputs")


def _level_accuracy(axes: Axes, report: dict[str, Any]) -> None:
    levels = report["by_level"]
    series = {
        name.replace(WITH_KEY, " (upper bound)"): [own["accuracy"][name] for own in levels.values()]
        for name in next(iter(levels.values()))["accuracy"]
    }
    _bars(axes, series, list(levels))
    axes.set(title="Accuracy by level", xlabel="level")


def _level_depth(axes: Axes, report: dict[str, Any]) -> None:
    levels = report["by_level"]
    names = {"depth": "mean_depth", "unique depth": "mean_unique_depth"}
    _bars(axes, {k: [own[v] for own in levels.values()] for k, v in names.items()}, list(levels))
    axes.set(title="Depth by level", xlabel="level", ylabel="blocks")
