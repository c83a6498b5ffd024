"""Training runs that start from one dense model, and are kept, so that a study can be resumed."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
from finetune import CACHE, Schedule, finetune, training_rows

import depthc

HOLDOUT_ROWS = 64


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--base", default="sentence-transformers/all-MiniLM-L12-v2")
    parser.add_argument("--rows", type=int, help="training rows to draw; by default, all")
    parser.add_argument("--dense-epochs", type=int, default=1, help="of the first stage")
    parser.add_argument("--epochs", type=float, default=1, help="of each method, after that")
    parser.add_argument("--learning-rate", type=float, default=5e-5, help="of the first stage")
    parser.add_argument("--batch-size", type=int, default=16)


@dataclass(frozen=True)
class Study:
    args: argparse.Namespace
    data: Path
    seed: int = 0

    @property
    def folder(self) -> Path:
        args = self.args
        settings = [Path(args.base).name, self.data.resolve().name, len(self.rows)]
        settings += [args.dense_epochs, args.epochs, args.learning_rate, args.batch_size, self.seed]
        return CACHE / "studies" / "-".join(map(str, settings))

    @cached_property
    def rows(self) -> pd.DataFrame:
        return training_rows(self.data, self.args.rows)

    @cached_property
    def model(self) -> Path:
        """The first stage: the base, fine-tuned as a dense model."""
        args = self.args
        plan = Schedule(args.dense_epochs, args.learning_rate, args.batch_size)
        return finetune(args.base, self.rows, self.folder / "model", plan, self.seed)

    def kept(self, name: str, make: Callable[[], depthc.CompiledModel]) -> depthc.CompiledModel:
        if not (self.folder / name).exists():
            make().save(self.folder / name)
        return depthc.load(self.folder / name)

    def train(self, name: str, model: Any = None, **settings: Any) -> depthc.CompiledModel:
        """The holdout is small, because the studies do their own scoring."""
        holdout = pd.read_json(self.data / "validation.jsonl", lines=True)[:HOLDOUT_ROWS]
        usual = {"epochs": self.args.epochs, "seed": self.seed, "holdout": holdout}
        usual |= {
            "batch_size": self.args.batch_size,
            "warmup": 0,
        }  # The first stage was the warm-up.
        return self.kept(
            name, lambda: depthc.train(model or self.model, self.rows, **usual | settings)
        )
