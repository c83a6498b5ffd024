"""`depthc compile --tune` beside the dense peers, alternating call by call, in one run.

    python benchmarks/tuned.py DATA_DIR --model FOLDER [--out-of-domain FILE...]

DATA_DIR holds train.jsonl, validation.jsonl and test.jsonl. One fit uses train, each precision's
threshold is set on validation, and every figure is measured on test. The artifacts are kept beside
the model, so a second run only measures.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from finetune import CACHED_MODEL
from peers import PEERS, OpenVino, peer_file
from scoring import TestSet

import depthc
from depthc.evaluation.report import environment
from depthc.runtime.engine import OnnxRuntimeEngine

PROMISE = ["--max-drop=0.01", "--confidence=0.5"]
CALIBRATION_ROWS = 300


def artifact(args: argparse.Namespace, name: str, *options: object) -> depthc.CompiledModel:
    """Made by the command line, in a process of its own, whose time and memory are recorded."""
    folder = args.model.with_name(f"{args.model.name}-tuned") / name
    if not folder.exists():
        command = [sys.executable, "-m", "depthc", "compile", args.model, "-o", folder, *options]
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=sys.stderr)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"Compiling {name} failed.")
        cost = {"seconds": time.perf_counter() - start, "peak GB": usage.ru_maxrss * 1024 / 1e9}
        folder.with_suffix(".json").write_text(json.dumps(cost))
    return depthc.load(folder, threads=args.threads)


def tuned(args: argparse.Namespace, precision: str) -> depthc.CompiledModel:
    train, validation = args.data / "train.jsonl", args.data / "validation.jsonl"
    fp32 = artifact(args, "fp32", "--tune", "--data", train, "--holdout", validation, *PROMISE)
    if precision == "fp32":
        return fp32
    same_curve = ["--curve", fp32.folder, "--data", validation, *PROMISE]
    return artifact(args, precision, "--precision", precision, *same_curve)


def measure(args: argparse.Namespace, precision: str) -> Iterator[tuple[str, Any]]:
    fast = tuned(args, precision)
    yield "making", json.loads(fast.folder.with_suffix(".json").read_bytes())
    yield "validation", fast.report["budget"]["summary"]
    chain = artifact(args, f"chain-{precision}", "--precision", precision)
    test = TestSet(args.data / "test.jsonl", fast)
    files = {name: peer_file(name, args.model, precision) for name in PEERS}
    peers: dict[str, Any] = {n: OnnxRuntimeEngine(f, args.threads) for n, f in files.items()}
    if precision == "int8":
        rows = TestSet(args.data / "train.jsonl", fast).rows[:CALIBRATION_ROWS]
        feeds = [fast.encoder.feed([row]) for row in rows]
        folder = args.model.with_name(f"{args.model.name}-peers") / "OpenVINO-int8"
        peers["OpenVINO"] = OpenVino(args.model, folder, args.threads, feeds)

    if "quality" in args.parts:
        # In int8 the models to match are still the fp32 ones.
        scored = {"tuned": fast} | ({"dense": chain} if precision == "fp32" else {})
        if precision == "fp32" and args.rival:
            scored["rival"] = depthc.compile(args.rival, None, threads=args.threads)
        yield "test", {name: test.score(model) for name, model in scored.items()}
        for file in args.out_of_domain:
            other = TestSet(file, fast, args.out_of_domain_tokens)
            yield str(file), {name: other.score(model) for name, model in scored.items()}
    for size in (1, 32) if "speed" in args.parts else ():
        engines = {"tuned": fast.engine, "chain": chain.engine, **peers}
        ms = test.milliseconds(engines, size, args.timed_rows)
        gains = {name: ms[name] / ms["tuned"] for name in ms if name != "tuned"}
        yield f"batch {size}", {"ms": ms, "gain over": gains}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, metavar="DATA_DIR")
    parser.add_argument("--model", type=Path, default=CACHED_MODEL, help="a model's folder")
    parser.add_argument("--rival", type=Path, help="a dense model trained for longer, to score")
    parser.add_argument("--precisions", nargs="+", default=["fp32", "int8"])
    parts = ["quality", "speed"]
    parser.add_argument("--parts", nargs="*", choices=parts, default=parts)
    parser.add_argument("--out-of-domain", nargs="*", type=Path, default=[], metavar="FILE")
    parser.add_argument("--out-of-domain-tokens", type=int, default=60_000, help="for each file")
    parser.add_argument("--timed-rows", type=int, default=512)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    print(json.dumps(environment(args.threads)))
    results = sys.stdout
    with contextlib.redirect_stdout(sys.stderr):  # The exporters print.
        for precision in args.precisions:
            for name, found in measure(args, precision):
                print(precision, name, json.dumps(found), file=results, flush=True)


if __name__ == "__main__":
    main()
