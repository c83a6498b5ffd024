"""depthc beside the dense peers, alternating call by call, in one run.

    python benchmarks/compare.py DATA_DIR

DATA_DIR holds train.jsonl, validation.jsonl and test.jsonl. Gates are fitted on train rows without
their labels, thresholds are set on validation, and every figure is measured on test. Each engine
is plain ONNX Runtime on a saved file, with the same options.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import random
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from finetune import CACHED_MODEL
from peers import PEERS, peer_file
from policies import gates_on_every_block
from scoring import time_rows

import depthc
from depthc.evaluation.data import read_examples
from depthc.evaluation.report import environment
from depthc.evaluation.running import mean_blocks, run_rows, sample_rows, work_done
from depthc.evaluation.scoring import truth_of
from depthc.runtime.engine import Engine, OnnxRuntimeEngine
from depthc.runtime.manifest import MODEL_FILE
from depthc.runtime.text import Tokens
from depthc.runtime.timer import speedup

LOADS = {"batch 1": (1, False), "32, arrival order": (32, False), "32, sorted": (32, True)}
SAMPLE_ROWS, SAMPLE_ROUNDS = 96, 3
GATE_ROWS, GATE_ROUNDS = 64, 5


@dataclass
class Comparison:
    """Everything that is measured at one precision."""

    args: argparse.Namespace
    precision: str
    folder: Path

    def run(self) -> dict[str, Any]:
        found: dict[str, Any] = {"precision": self.precision}
        if {"chain", "budget"} & set(self.args.parts):  # Budget needs to know the faster peer.
            found["chain"] = self.chain_against_peers()
        if "gates" in self.args.parts:
            found["gates"] = self.gate_overhead()
        if "int8" in self.args.parts and self.precision == "int8":
            found["int8"] = self.int8_fidelity()
        if "budget" in self.args.parts:
            found["budget"] = self.budget(found["chain"])
        return found

    def chain_against_peers(self) -> dict[str, Any]:
        found = {}
        for load in LOADS:
            seconds = self.time({"chain": self.chain.engine, **self.peers}, load)
            ms = {name: 1e3 * float(np.median(times.mean(1))) for name, times in seconds.items()}
            peer = min(PEERS, key=ms.__getitem__)
            found[load] = {"ms": ms, "peer": peer, "gain": speedup(seconds[peer], seconds["chain"])}
        return found

    def gate_overhead(self) -> dict[str, Any]:
        """Real gates on every block, with biases that settle each decision."""
        blocks = self.chain.manifest.source.block_count
        width = json.loads((self.args.model / "config.json").read_bytes())["hidden_size"]
        patterns = {
            "all open": [True] * blocks,
            "even blocks skipped": [index % 2 == 1 for index in range(blocks)],
            "odd blocks skipped": [index % 2 == 0 for index in range(blocks)],
        }
        gated = {name: self.compile(gates_on_every_block(width, p)) for name, p in patterns.items()}
        sample = sample_rows(self.rows, GATE_ROWS)
        dense_flops = self.mean_flops(self.chain, sample)
        ideal = {
            name: dense_flops / self.mean_flops(model, sample) for name, model in gated.items()
        }
        files = {name: m.folder / MODEL_FILE for name, m in {"chain": self.chain, **gated}.items()}
        rounds: dict[str, list[dict[str, np.ndarray]]] = {"batch 1": [], "32, arrival order": []}
        for _ in range(GATE_ROUNDS):
            # One session can be some percent off another of the same file, so each round reloads.
            engines = {name: OnnxRuntimeEngine(f, self.args.threads) for name, f in files.items()}
            for load, timed in rounds.items():
                timed.append(self.time(engines, load, GATE_ROWS, rounds=1))
        found: dict[str, Any] = {"ideal": ideal}
        for load, timed in rounds.items():
            seconds = {name: np.vstack([times[name] for times in timed]) for name in files}
            found[load] = {name: speedup(seconds["chain"], seconds[name]) for name in gated}
        return found

    def int8_fidelity(self) -> dict[str, Any]:
        def answers(engine: Engine, size: int) -> np.ndarray:
            batches = (self.rows[i : i + size] for i in range(0, len(self.rows), size))
            feeds = map(self.chain.encoder.feed, batches)
            return np.concatenate([engine.run(feed)["logits"].argmax(-1) for feed in feeds])

        found = {}
        for name, engine in {"chain": self.chain.engine, **self.peers}.items():
            alone, together = answers(engine, 1), answers(engine, 32)
            found[name] = {
                "agreement with fp32": float((alone == self.original).mean()),
                "answers changed by the batch": int((alone != together).sum()),
            }
        return found

    def budget(self, chain: dict[str, Any]) -> dict[str, Any]:
        train, validation = (
            [example.input for example in read_examples(self.args.data / f"{split}.jsonl")]
            for split in ("train", "validation")
        )
        texts = random.Random(0).sample(train, min(self.args.fit_rows, len(train)))
        start = time.perf_counter()
        fast = self.compile(
            depthc.Budget(
                texts, holdout=validation, min_agreement=self.args.min_agreement, confidence=0.5
            )
        )
        found: dict[str, Any] = {"fit seconds": time.perf_counter() - start}

        outputs = run_rows(fast.engine, fast.encoder, self.rows, "Scoring")
        paths, flops = work_done(fast.manifest.plan, outputs, self.rows)
        answers = outputs["logits"].argmax(-1)
        truth = truth_of(fast.task, self.examples).argmax(-1)
        found |= {
            "program": str(fast.program).splitlines(),
            "accuracy": float((answers == truth).mean()),
            "original accuracy": float((self.original == truth).mean()),
            "agreement": float((answers == self.original).mean()),
            "mean blocks": mean_blocks(paths),
            "ideal": float(
                work_done(self.chain.manifest.plan, {}, self.rows)[1].sum() / flops.sum()
            ),
        }
        for load in LOADS:
            peer = self.peers[chain[load]["peer"]]
            engines = {"peer": peer, "chain": self.chain.engine, "budget": fast.engine}
            seconds = self.time(engines, load, self.args.timed_rows or len(self.rows), rounds=1)
            total = {name: float(times.sum()) for name, times in seconds.items()}
            found[load] = {
                "ms": {name: 1e3 * float(times.mean()) for name, times in seconds.items()},
                "gain over the peer": total["peer"] / total["budget"],
                "of which depth": total["chain"] / total["budget"],
            }
        return found

    @cached_property
    def chain(self) -> depthc.CompiledModel:
        return self.compile(None)

    @cached_property
    def peers(self) -> dict[str, Engine]:
        files = {name: peer_file(name, self.args.model, self.precision) for name in PEERS}
        return {name: OnnxRuntimeEngine(file, self.args.threads) for name, file in files.items()}

    @cached_property
    def examples(self) -> list[Any]:
        return read_examples(self.args.data / "test.jsonl")

    @cached_property
    def rows(self) -> list[Tokens]:
        """Shuffled once: a file that is sorted by label is no picture of how requests arrive."""
        random.Random(0).shuffle(self.examples)
        return self.chain.encoder.encode([example.input for example in self.examples])

    @cached_property
    def original(self) -> np.ndarray:
        """The fp32 answers, from a graph that is not ours."""
        file = peer_file("transformers.exporters", self.args.model, "fp32")
        engine = OnnxRuntimeEngine(file, self.args.threads)
        return run_rows(engine, self.chain.encoder, self.rows, "The original")["logits"].argmax(-1)

    def compile(self, policy: Any) -> depthc.CompiledModel:
        path, threads = tempfile.mkdtemp(dir=self.folder), self.args.threads
        depthc.compile(self.args.model, policy, precision=self.precision, threads=threads).save(
            path
        )
        return depthc.load(path, threads=threads)

    def mean_flops(self, model: depthc.CompiledModel, rows: Sequence[Tokens]) -> float:
        outputs = run_rows(model.engine, model.encoder, rows, "Counting")
        return float(work_done(model.manifest.plan, outputs, rows)[1].mean())

    def time(
        self,
        engines: dict[str, Engine],
        load: str,
        count: int = SAMPLE_ROWS,
        rounds: int = SAMPLE_ROUNDS,
    ) -> dict[str, np.ndarray]:
        size, by_length = LOADS[load]
        rows = sample_rows(self.rows, count, size)
        if by_length:  # Sorted over the whole set, so that a small sample pads no more than it.
            ordered = sorted(self.rows, key=lambda row: len(row.ids))
            batches, wanted = len(ordered) // size, len(rows) // size
            starts = [size * ((2 * k + 1) * batches // (2 * wanted)) for k in range(wanted)]
            rows = [row for start in starts for row in ordered[start : start + size]]
        return time_rows(engines, self.chain.encoder, rows, size, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, metavar="DATA_DIR")
    parser.add_argument("--model", type=Path, default=CACHED_MODEL, help="a model's folder")
    parser.add_argument("--precisions", nargs="+", default=["fp32", "int8"])
    parts = ["chain", "gates", "int8", "budget"]
    parser.add_argument("--parts", nargs="*", choices=parts, default=parts)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--fit-rows", type=int, default=8000)
    parser.add_argument("--min-agreement", type=float, default=0.98)
    parser.add_argument("--timed-rows", type=int, help="for Budget; by default, all of test")
    args = parser.parse_args()
    print(json.dumps(environment(args.threads)))
    for precision in args.precisions:
        with tempfile.TemporaryDirectory() as folder:
            with contextlib.redirect_stdout(sys.stderr):  # The exporters print.
                found = Comparison(args, precision, Path(folder)).run()
            print(json.dumps(found, indent=1), flush=True)


if __name__ == "__main__":
    main()
