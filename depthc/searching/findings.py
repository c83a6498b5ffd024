"""What a search found, as data for report.json and as sentences for a person."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from depthc.searching import analysis
from depthc.searching.edits import Path
from depthc.searching.experiment import Found
from depthc.searching.settings import Settings
from depthc.searching.trials import Case
from depthc.spans import format_blocks

WITH_KEY = "_with_answer_key"

TITLES = {
    "original": "The untouched model",
    "search": "The search's choice, made without the key",
    f"search{WITH_KEY}": "Search, with the answer key (upper bound)",
    f"random{WITH_KEY}": "Random edits, with the answer key (upper bound)",
    f"sampling{WITH_KEY}": "Sampling, with the answer key (upper bound)",
    "original_held_out": "Held out: the untouched model",
    "held_out": "Held out: the best found path",
    "routers": "Held out: the routers",
}


@dataclass(frozen=True)
class Findings:
    settings: Settings
    found: Found
    shared: Case  # Paths that were tried on every searched input.
    best: Path  # The best of those, other than the untouched one.
    held_out: Case

    def report(self, routed: Sequence[float] | None) -> dict[str, Any]:
        """`routed` is how right the routers were on each held-out input."""
        cases, held, problem = self.found.cases, self.held_out, self.held_out.problem
        chosen = [case.chosen(self.settings) for case in cases]
        paths = [path for case, path in zip(cases, chosen, strict=True) for _ in case.rows]
        count = problem.subject.block_count
        agreement = {
            "search": [a for c, path in zip(cases, chosen, strict=True) for a in c.agreeing(path)],
            "held_out": held.agreeing(self.best),
        }
        report = {
            "settings": vars(self.settings),
            "inputs": {"searched": len(paths), "held_out": len(held.rows)},
            "accuracy": None,
            **analysis.with_intervals("agreement", agreement),
            "best_path": format_blocks(self.best),
            "pareto": self._pareto(),
            "cost": dict(self.found.cost),
            "usage": analysis.usage(paths, count),
        }
        if problem.keys is None:
            return report
        after = [right for c, path in zip(cases, chosen, strict=True) for right in c.right(path)]
        searched = self._searched(after)
        others = {
            "original_held_out": held.right(held.untouched),
            "held_out": held.right(self.best),
        }
        others |= {"routers": list(routed)} if routed else {}
        levels = [problem.levels[row] for case in cases for row in case.rows]
        return report | {
            **analysis.with_intervals("accuracy", searched | others),
            "upper_bounds": [name for name in searched if name.endswith(WITH_KEY)],
            "changes": analysis.changes(searched["original"], after, paths, count),
            "by_level": analysis.by_level(levels, searched, paths),
        }

    def _searched(self, chosen: list[float]) -> dict[str, list[float]]:
        cases = self.found.cases
        shares = {
            "original": [right for case in cases for right in case.right(case.untouched)],
            "search": chosen if self.settings.reward != "answer-key" else [],
            f"search{WITH_KEY}": [right for case in cases for right in case.best_by_key()],
            f"random{WITH_KEY}": self.found.random,
            f"sampling{WITH_KEY}": self.found.sampling,
        }
        return {name: own for name, own in shares.items() if own}

    def _pareto(self) -> list[dict[str, Any]]:
        held = self.held_out
        measure = held.agreeing if held.problem.keys is None else held.right
        return [
            {"path": format_blocks(path), "length": len(path), "reward": reward}
            | {"held_out": fmean(measure(path))}
            for path, reward in self.shared.pareto(self.settings).items()
        ]


def figure_rows(report: dict[str, Any]) -> list[tuple[str, str, str]]:
    """A title, a share and its interval, for a table."""
    name = "agreement" if report["accuracy"] is None else "accuracy"
    intervals = report[f"{name}_intervals"]
    return [
        (TITLES[key], f"{share:.1%}", "{:.1%} to {:.1%}".format(*intervals[key]))
        for key, share in report[name].items()
    ]


def summary(report: dict[str, Any]) -> Iterator[str]:
    inputs, cost, usage = report["inputs"], report["cost"], report["usage"]
    yield (
        f"{inputs['searched']:,} inputs were searched, and {inputs['held_out']:,} others held out. "
        f"The search ran {cost['paths']:,} paths, in {cost['flops'] / 1e9:,.1f} GFLOPs and "
        f"{cost['seconds']:,.0f} s. Its chosen paths run {usage['mean_depth']:.1f} blocks, "
        f"{usage['mean_unique_depth']:.1f} of them different, of {report['blocks']}."
    )
    if report["accuracy"] is None:
        yield "The data has no answer key, so the figures are agreement with the untouched model."
    else:
        yield (
            "An upper bound picked its answer by looking at the key, which a deployed model "
            "cannot do. The held-out figures are what to expect of one."
        )
    yield f"The best found path for all inputs is {report['best_path']}."
    if routers := report.get("routers"):
        yield (
            f"The routers learned from {routers['lessons']:,} paths. On held-out inputs they run "
            f"{routers['mean_blocks']:.1f} blocks, at {routers['speedup']['median']:.2f}x the "
            f"dense speed at batch 1, and agree with it on {routers['agreement']:.1%}."
        )
    elif report["settings"]["routers"]:
        yield "No routers were trained: no input has a rewarded path that they could take."
    if report["repeated_inputs"]:
        yield f"{report['repeated_inputs']:,} repeated inputs were counted once."
    if report["truncated_inputs"]:
        yield f"{report['truncated_inputs']:,} texts were cut to the model's limit."
