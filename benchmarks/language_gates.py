"""Perplexity against FLOPs: trained gates, the best static chain, and dense, with the same LoRA.

    python benchmarks/language_gates.py TRAIN_FILE VALIDATION_FILE TEST_FILE [--dropped N...]

The chain is the best of four ways to pick its blocks, judged on validation before training. The
gates aim for the chain's FLOPs.
"""

from __future__ import annotations

import argparse
import itertools
import json
from pathlib import Path
from typing import Any

from finetune import CACHE

import depthc
from depthc.evaluation.data import read_examples
from depthc.evaluation.language.corpus import perplexity
from depthc.evaluation.language.tasks import read_task
from depthc.fitting.damage import least_needed
from depthc.fitting.language.reading import Reading
from depthc.fitting.language.texts import split_text
from depthc.fitting.presets import METHODS, Methods
from depthc.fitting.recipe import Recipe
from depthc.fitting.subject import Subject
from depthc.passes.pipeline import apply_policy
from depthc.sources import SourceModel

VALIDATION_LINES = 24


class Study:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.data = texts(args.train)[: args.lines]
        self.holdout = texts(args.validation)[:VALIDATION_LINES]

    def run(self, name: str, **settings: Any) -> float:
        """Prints the test figures, and gives the FLOPs of a token."""
        args = self.args
        usual = {k: getattr(args, k) for k in ("window", "batch_size", "learning_rate")}
        folder = CACHE / "-".join(map(str, [Path(args.model).name, args.lines, *usual.values()]))
        if not (folder / name).exists():
            settings = {k: v() if callable(v) else v for k, v in settings.items()}
            fast = depthc.train(args.model, self.data, holdout=self.holdout, **usual, **settings)
            fast.save(folder / name)
        model: Any = depthc.load(folder / name)
        result = read_task(args.test, model, "perplexity", args.windows).run(model)
        work = {"blocks": result.mean_blocks, "MFLOPs": result.mean_flops / 1e6}
        print(
            name,
            json.dumps(result.figures | work | model.report["training"]["run"]),
            flush=True,
        )
        return result.mean_flops

    def best_chain(self, dropped: int) -> depthc.Chain:
        source = SourceModel.of(self.args.model)
        subject = Subject.of(source, source.capture(None, None), "The study")
        data, holdout = read_examples(self.data), read_examples(self.holdout)
        split = split_text(data, holdout, subject.encoder, self.args.window)
        rows, reading = [tokens for _, tokens in split.fit], Reading(subject, split.holdout)
        methods = Methods(subject, Recipe(flops=1 - dropped / subject.block_count), rows)
        chains = [METHODS[name](methods).rules[0] for name in ("truncate", "shortgpt", "angular")]
        kept = set(range(subject.block_count)).difference(
            itertools.islice(least_needed(subject, rows), dropped)
        )
        chains.append(depthc.Chain(sorted(kept)))

        def untrained(chain: Any) -> float:
            program = apply_policy(subject.captured, depthc.Policy(chain))
            return perplexity(reading.interpreted(program, "Trying a chain"))

        return min(chains, key=untrained)


def texts(file: Path) -> list[Any]:
    return [example.input for example in read_examples(file) if example.input]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("train", "validation", "test"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dropped", nargs="+", type=int, default=[4, 8, 13], help="blocks")
    parser.add_argument("--lines", type=int, help="of the training file; by default, all")
    parser.add_argument("--window", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    parser.add_argument("--windows", type=int, default=6, help="of 1,024 tokens, to test on")
    study = Study(parser.parse_args())
    dense = study.run("dense", method="dense")
    for dropped in study.args.dropped:
        chain = study.run(f"chain less {dropped}", policy=lambda n=dropped: study.best_chain(n))
        study.run(f"gates for {dropped}", flops=chain / dense)


if __name__ == "__main__":
    main()
