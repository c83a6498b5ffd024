"""The semantic-aware gate against its claim: 40% fewer FLOPs, with no loss.

    python benchmarks/gate_claim.py DATA_DIR... [--seeds N] [--ablations]

Each DATA_DIR is a GLUE task. From one fine-tuned model, a dense and a gated model train for the
same steps, and both are scored on the test split, or on validation where there is none.
"""

from __future__ import annotations

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

import torch
from finetune import with_new_head
from scoring import TestSet, test_file
from study import Study, add_options

import depthc

ABLATIONS: dict[str, dict[str, Any]] = {
    "random token": {"pooling": "random"},
    "first token": {"pooling": "cls"},
    "width 512": {"gate_width": 512},
    "soft gates": {"soft_gates": True},
    "one learning rate": {"gate_learning_rate": 2e-5},
    "penalty 0.005": {"penalty": 0.005},
    "penalty 0.1": {"penalty": 0.1},
}


def figures(study: Study, model: depthc.CompiledModel) -> dict[str, float]:
    found = model.report["training"]
    return TestSet(test_file(study.data), model).score(model) | {
        "gates that vary": sum(gate["varies"] for gate in found["gates"]),
        "added parameters": found["added_parameters"],
        "seconds": found["run"]["seconds"],
    }


def claim(studies: list[Study]) -> None:
    for method in ("dense", "gates"):
        runs = [figures(study, study.train(method, method=method)) for study in studies]
        columns = {name: [run[name] for run in runs] for name in runs[0]}
        found = {
            name: [statistics.mean(column), *([statistics.stdev(column)] if column[1:] else [])]
            for name, column in columns.items()
        }
        print(studies[0].data.name, method, json.dumps(found), flush=True)


def ablations(study: Study) -> None:
    torch.manual_seed(study.seed)
    args = study.args
    # The dense stage's steps go to joint training instead.
    cold = {
        "model": with_new_head(args.base, study.rows),
        "epochs": args.dense_epochs + args.epochs,
    }
    for name, settings in (ABLATIONS | {"no warm-up": cold}).items():
        try:
            found: Any = figures(study, study.train(name, **settings))
        except depthc.DepthcError as error:
            found = str(error)
        print(study.data.name, name, json.dumps(found), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, nargs="+", metavar="DATA_DIR")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--ablations", action="store_true")
    add_options(parser)
    args = parser.parse_args()
    for data in args.data:
        claim([Study(args, data, seed) for seed in range(args.seeds)])
        if args.ablations:
            ablations(Study(args, data))


if __name__ == "__main__":
    main()
