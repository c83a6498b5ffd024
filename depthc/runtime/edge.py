"""A bundle's one command: checks the artifact on this device, and times it."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import Any, Mapping, Sequence

import numpy as np

from depthc import __version__
from depthc.errors import DepthcError
from depthc.runtime.board import describe_board
from depthc.runtime.engine import Engine
from depthc.runtime.generation import Decoding, exactly
from depthc.runtime.loader import ENGINES, load
from depthc.runtime.model import CompiledModel
from depthc.runtime.samples import Arrays, Samples, sample_outputs
from depthc.runtime.signature import ROUTE_OUTPUT
from depthc.runtime.staged.dispatcher import Dispatcher
from depthc.runtime.timing import latency

ARTIFACT, BASELINE = "artifact", "baseline"

# A row is right within this share of the largest expected output. Engines round differently.
_TOLERANCES = {"fp32": 0.005, "fp16": 0.05, "int8": 0.1, "int4": 0.1}
# A score within rounding of its threshold can send a row another way.
_LEAST_SAME_ROUTES = {"fp32": 0.98, "fp16": 0.9, "int8": 0.8, "int4": 0.8}
_NEW_TOKENS = 16


def main(folder: Path) -> int:
    parser = argparse.ArgumentParser(prog=f"python3 {folder}", description=__doc__)
    parser.add_argument("--engine", choices=ENGINES, help="by default, the target's")
    parser.add_argument("--output", "-o", type=Path, default=Path("bench.json"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, help="for ONNX Runtime")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be 1 or more")
    try:
        found = measure(folder, args.engine, args.threads, args.rounds)
        args.output.write_text(json.dumps(found, indent=1), encoding="utf-8")
    except (DepthcError, OSError) as error:
        print(f"depthc: {error}", file=sys.stderr)
        return 2
    print("\n".join([*_summary(found), f"Saved to {args.output}"]))
    return 0 if found["verified"] else 1


def measure(folder: Path, engine: str | None, threads: int | None, rounds: int) -> dict[str, Any]:
    samples, before = Samples.read(folder), describe_board()
    fast = load(folder / ARTIFACT, engine=engine, threads=threads)
    engines, lowerings, name = {"compiled": fast.engine}, {"staged": fast.engine}, None
    if (folder / BASELINE).exists():
        engines["dense"] = load(folder / BASELINE, engine=engine, threads=threads).engine
    if isinstance(fast.engine, Dispatcher):
        name = fast.engine.stages.name
        if fast.engine.schedule.single is not None:
            lowerings["single"] = fast.engine.lowered("single")
    checks = {lowering: _check(fast, own, samples) for lowering, own in lowerings.items()}
    blocks = {"compiled": samples.mean_blocks, "dense": fast.manifest.source.block_count}
    timed: Any = (
        {} if fast.manifest.language is None else {"call": lambda e, f: _generate(fast, e, f)}
    )
    timings = [
        latency(engines, feeds, rounds, blocks, **timed) for feeds in samples.by_batch_size()
    ]
    return {
        "artifact": fast.manifest.identity,
        "verified": all(check["passed"] for check in checks.values()),
        "checks": checks,
        "latency": timings,
        "environment": {
            "engine": name,
            "threads": threads,
            "depthc": __version__,
            **describe_board(),
        },
        "temperatures_before_c": before["temperatures_c"],
    }


def _check(fast: CompiledModel, engine: Engine, samples: Samples) -> dict[str, Any]:
    same_routes: list[bool] = []
    errors: list[float] = []
    for feed, expected in zip(samples.feeds, samples.expected):
        found = sample_outputs(fast, engine, feed)
        rows = len(next(iter(feed.values())))
        same = np.equal(found.get(ROUTE_OUTPUT, np.zeros(rows)), expected.get(ROUTE_OUTPUT, 0))
        same_routes += map(bool, np.all(same.reshape(rows, -1), axis=1))
        errors += _errors(fast, feed, found, expected)[same_routes[-rows:]].tolist()
    precision = fast.manifest.precision
    share, error = float(np.mean(same_routes)), float(np.nan_to_num(np.max([0, *errors]), nan=1))
    passed = share >= _LEAST_SAME_ROUTES[precision] and error <= _TOLERANCES[precision]
    return {"rows": len(same_routes), "same_routes": share, "worst_error": error, "passed": passed}


def _errors(fast: CompiledModel, feed: Arrays, found: Arrays, expected: Arrays) -> np.ndarray:
    """For each row, as a share of the output's size. Padding has no right answer."""
    signature, worst = fast.manifest.signature, []
    for name in signature.outputs:
        error = np.abs(found[name].astype(float) - expected[name])
        if signature.padding and name in signature.per_token_outputs and not fast.manifest.language:
            error[feed[signature.padding.input] == signature.padding.value] = 0
        worst.append(error.reshape(len(error), -1).max(1) / max(1, np.abs(expected[name]).max()))
    return np.max(worst, axis=0)


def _generate(fast: Any, engine: Any, feed: Mapping[str, np.ndarray]) -> None:
    prompts = [
        row[real != 0].tolist() for row, real in zip(feed["input_ids"], feed["attention_mask"])
    ]
    room = (fast.manifest.signature.max_length or sys.maxsize) - max(map(len, prompts))
    Decoding(
        engine, prompts, exactly(max(1, min(_NEW_TOKENS, room))), fast.language.routes_by_prompt
    ).finish()


def _summary(found: Mapping[str, Any]) -> Sequence[str]:
    lines = [
        f"{name}: {'verified' if check['passed'] else 'FAILED'}. {check['same_routes']:.0%} of "
        f"{check['rows']} rows took their route, with a worst error of {check['worst_error']:.2%}."
        for name, check in found["checks"].items()
    ]
    for timing in found["latency"]:
        names = [name for name in ("compiled", "single", "dense") if name in timing]
        times = ", ".join(f"{name} {timing[name]['p50_ms']['median']:.2f} ms" for name in names)
        gain = f"; {timing['speedup']['median']:.2f}x" if "speedup" in timing else ""
        lines.append(f"batch {timing['batch_size']}, p50: {times}{gain}")
    return lines
