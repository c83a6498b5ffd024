"""Quality against measured latency for every method, and what int8 and pruning add.

    python benchmarks/baselines.py DATA_DIR [--plot FILE]

Every method starts from one fine-tuned model, and is scored and timed on the test split. Budget
sets its thresholds on validation, so the task needs both.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import torch
from scoring import TestSet
from study import Study, add_options
from torch.nn.utils import prune
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import depthc

Named = Iterator[tuple[str, str, depthc.CompiledModel]]  # A series, a point's name, its artifact.

SHARES_ON_A_CURVE = (0.25, 0.4, 0.6)
TRAINED = {
    "dense": {"method": "dense"},
    "gates": {"method": "gates"},
    "half-gates": {"method": "half-gates"},
    "loop": {"method": "loop"},
    "half the blocks": {"method": "truncate", "flops": 1 / 2},
    "a third of the blocks": {"method": "truncate", "flops": 1 / 3},
    **{m: {"method": m} for m in ("shortgpt", "angular", "layerdrop", "reorder", "parallel")},
}


def methods(study: Study) -> Named:
    for name, settings in TRAINED.items():
        yield "truncate" if "blocks" in name else name, name, study.train(name, **settings)
    for name in ("entropy", "patience"):
        yield from along_curve(study, name, study.train(name, method=name))
    for name, tune in (("Budget", False), ("Budget, tuned", True)):
        holdout = study.data / "validation.jsonl"
        budget = depthc.Budget(
            study.rows, holdout=holdout, max_drop=0.01, confidence=0.5, tune=tune
        )
        fitted = study.kept(name, partial(depthc.compile, study.model, budget))
        yield name, name, fitted
        yield from along_curve(study, name, fitted)


def along_curve(study: Study, name: str, fitted: depthc.CompiledModel) -> Named:
    """The points are picked by depth alone."""
    curve = (fitted.report.get("budget") or fitted.report["training"])["curve"]
    wanted = [share * fitted.manifest.source.block_count for share in SHARES_ON_A_CURVE]
    points = {min(curve, key=lambda p: abs(p["mean_blocks"] - w))["point"] for w in wanted}
    for point in sorted(points):
        label = f"{name}, point {point}"
        make = lambda p=point: depthc.compile(study.model, depthc.Policy.load(fitted.folder).at(p))  # noqa: E731
        yield name, label, study.kept(label, make)


def composition(study: Study) -> Named:
    """Half of the blocks' weights go, by size. Training then keeps them at zero."""
    pruned = AutoModelForSequenceClassification.from_pretrained(study.model)
    tokenizer = AutoTokenizer.from_pretrained(study.model)
    for name, layer in pruned.named_modules():
        if isinstance(layer, torch.nn.Linear) and any(part.isdigit() for part in name.split(".")):
            prune.remove(prune.l1_unstructured(layer, "weight", 0.5), "weight")
    for name, model in (("gates", study.model), ("gates, pruned", pruned)):
        fp32 = study.train(name, model, method="gates")
        yield "", name, fp32
        int8 = partial(depthc.compile, model, fp32.folder, processor=tokenizer, precision="int8")
        yield "", f"{name}, int8", study.kept(f"{name}, int8", int8)


def plot(found: dict[str, dict[str, Any]], title: str, file: Path) -> None:
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "depthc"}
    figure, axes = plt.subplots(figsize=(8, 5), layout="constrained")
    metric = next(iter(found["dense"]))
    series = [name for name in dict.fromkeys(p["series"] for p in found.values()) if name]
    for index, name in enumerate(series):
        points = sorted((p["ms"], p[metric]) for p in found.values() if p["series"] == name)
        colour, marker = plt.cm.tab10(index % 10), "osD^v"[index % 5 - index // 10]
        axes.plot(*zip(*points, strict=True), marker=marker, color=colour, label=name)
    axes.axhline(
        found["dense"][metric] - 1, color="grey", linestyle=":", label="dense less 1 point"
    )
    axes.set(xlabel="ms a row, at batch 1", ylabel=f"{metric}, %", title=title, xlim=0)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(
        file, metadata={"Date": None, "Creator": None} if file.suffix == ".svg" else None
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, metavar="DATA_DIR")
    parser.add_argument("--plot", type=Path, default=Path("quality-latency.svg"))
    parser.add_argument("--timed-rows", type=int, default=256)
    parser.add_argument("--train-only", action="store_true", help="to time later, when idle")
    add_options(parser)
    args = parser.parse_args()
    study = Study(args, args.data)
    made = {name: (series, model) for series, name, model in methods(study)}
    made = {name: (series, model) for series, name, model in composition(study)} | made
    if args.train_only:
        return
    test = TestSet(args.data / "test.jsonl", made["dense"][1])
    ms = test.milliseconds({name: m.engine for name, (_, m) in made.items()}, 1, args.timed_rows)
    found = {}
    for name, (series, model) in made.items():
        found[name] = test.score(model) | {"ms": ms[name], "series": series}
        print(name, json.dumps(found[name]), flush=True)
    plot(found, f"{Path(args.base).name} on {args.data.resolve().name}", args.plot)


if __name__ == "__main__":
    main()
