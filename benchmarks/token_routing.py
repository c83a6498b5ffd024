"""Routing tokens against routing rows, on text classifiers.

    python benchmarks/token_routing.py DATA_DIR...

Each DATA_DIR is a GLUE task. Every method starts from one fine-tuned model, and is scored and timed
on the test split. Those that train aim for the same share of the dense model's work.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from scoring import TestSet
from study import Study, add_options

import depthc

METHODS = ("dense", "token-gates", "top-tokens", "merge")
BATCH_SIZES = (1, 32)


def models(study: Study, flops: float) -> Iterator[tuple[str, depthc.CompiledModel]]:
    yield "start", study.kept("start", partial(depthc.compile, study.model, None))
    for method in METHODS:
        yield method, study.train(f"{method} at {flops}", method=method, flops=flops)
    # At a large batch size Budget tries merging too, however short the texts are.
    promise = {"max_drop": 0.01, "confidence": 0.5, "batch_size": max(BATCH_SIZES)}
    budget = depthc.Budget(study.rows, holdout=study.data / "validation.jsonl", **promise)
    yield "Budget", study.kept("Budget for batches", partial(depthc.compile, study.model, budget))


def table_rows(data: Path, made: dict[str, depthc.CompiledModel], count: int) -> Iterator[str]:
    test = TestSet(data / "test.jsonl", made["dense"])
    engines = {name: model.engine for name, model in made.items()}
    times = [test.milliseconds(engines, size, count) for size in BATCH_SIZES]
    scores = {name: test.score(model) for name, model in made.items()}
    for name, own in scores.items():
        gains = [scores["dense"]["MFLOPs"] / own["MFLOPs"], *(t["dense"] / t[name] for t in times)]
        cells = " | ".join(f"{gain:.2f}x" for gain in gains)
        yield f"| {data.name} | {name} | {own['accuracy']:.1f} | {cells} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, nargs="+", metavar="DATA_DIR")
    parser.add_argument("--flops", type=float, default=0.5)
    parser.add_argument("--timed-rows", type=int, default=128)
    parser.add_argument("--train-only", action="store_true", help="to time later, when idle")
    add_options(parser)
    args = parser.parse_args()
    made = {data: dict(models(Study(args, data), args.flops)) for data in args.data}
    if not args.train_only:
        print("| task | method | accuracy | FLOPs gain | at batch 1 | at batch 32 |")
        print("|---" * 6 + "|")
        for data, own in made.items():
            print(*table_rows(data, own, args.timed_rows), sep="\n", flush=True)


if __name__ == "__main__":
    main()
