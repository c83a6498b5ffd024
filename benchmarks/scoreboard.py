"""Every task through every interface, on small and large inputs, beside each dense peer.

    python benchmarks/scoreboard.py DATA_DIR

Each step's result is kept in ~/.cache/depthc/scoreboard, so a stopped run goes on. `--again time`
repeats a step. The operating point is set on one split at confidence 0.5, and scored on another.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from cases import CASES
from peers import OpenVino, export_with_optimum, export_with_transformers

import depthc
from depthc.evaluation.data import read_examples
from depthc.evaluation.encoding import encode_examples
from depthc.evaluation.promise import Reference
from depthc.evaluation.report import environment
from depthc.evaluation.running import READINGS, in_arrival_order, run_rows, sample_rows, work_done
from depthc.evaluation.scoring import scoring_of, truth_of
from depthc.runtime.engine import open_session
from depthc.runtime.manifest import MODEL_FILE
from depthc.runtime.rows import flatten
from depthc.runtime.timer import time_in_turn

HOME = Path.home() / ".cache" / "depthc" / "scoreboard"
TASKS = (*CASES, "generation")  # The last is decoding.py's, and has only the step `time`.
STEPS = ("fit", "score", "export", "time")
SMALL_FLOPS, LARGE_FLOPS = 1.1e12, 1.2e12  # That the dense model does in each timing.
MOST_SMALL_ROWS, MOST_LARGE_BATCHES = 400, 12


@dataclass
class Entry:
    """One task's row. Each of STEPS is a method."""

    name: str
    data: Path
    threads: int

    def fit(self) -> dict[str, Any]:
        case, (rows, holdout, _), start = CASES[self.name], self.splits, time.perf_counter()
        promise = {"max_drop": case.max_drop, "confidence": 0.5, "tune": case.tune}
        budget = depthc.Budget(rows, holdout=holdout, **promise) if case.is_trained else None
        fast = depthc.compile(case.model, budget, processor=case.processor, threads=self.threads)
        fast.save(self.folder / "compiled")
        return {"seconds": time.perf_counter() - start, "threads": self.threads}

    def score(self) -> dict[str, Any] | None:
        if not CASES[self.name].is_trained:
            return None
        task, rows = self.task, self.rows
        found = {
            n: run_rows(m.engine, m.encoder, rows, "Scoring", task) for n, m in self.models.items()
        }
        answers = {n: scoring_of(task).answers(rows, own[READINGS]) for n, own in found.items()}
        flops = {
            n: work_done(m.manifest.plan, found[n], rows)[1].sum() for n, m in self.models.items()
        }
        reference = Reference(task, answers["dense"], truth_of(task, self.examples))
        quality = reference.measure(answers["compiled"]) | reference.intervals(answers["compiled"])
        return quality | {"classes": None, "ideal": float(flops["dense"] / flops["compiled"])}

    def export(self) -> dict[str, str | None]:
        """For each peer, None, or why it could not take the model."""
        case = CASES[self.name]
        makers: dict[str, Callable[[Path], Any]] = {
            "transformers.exporters": lambda to: export_with_transformers(case.model, to, "fp32"),
            "OpenVINO": lambda to: OpenVino(case.model, to, self.threads),
        }
        if task := case.optimum_task:
            makers["Optimum"] = lambda to: export_with_optimum(case.model, to, "fp32", task)
        failures: dict[str, str | None] = {}
        for name, make in makers.items():
            try:
                make(self.folder / name)
                failures[name] = None
            except Exception as error:
                failures[name] = repr(error)[:200]
        return failures

    def time(self) -> dict[str, Any]:
        fast, dense = self.models["compiled"], self.models["dense"]
        # A session of its own, or it would find the caches warm after the call.
        plain = open_session(fast.folder / MODEL_FILE, self.threads)
        runners = {"plain": _plain(plain), "dense": _plain(dense.engine.session)}
        for name in (name for name, failure in self.result("export").items() if failure is None):
            if name == "OpenVINO":
                runners[name] = OpenVino(
                    CASES[self.name].model, self.folder / name, self.threads
                ).run
            else:
                runners[name] = _plain(open_session(self.folder / name / MODEL_FILE, self.threads))
        runners["call"] = lambda feed: fast(**feed)
        found: dict[str, Any] = {"environment": environment(self.threads), "loads": {}}
        for size, feeds in self._loads().items():
            seconds = time_in_turn(runners, feeds, 1)
            found["loads"][size] = {
                name: 1e3 * float(times.mean()) for name, times in seconds.items()
            }
        return found | self._from_raw_inputs()

    def _loads(self) -> dict[int, list[Any]]:
        """Large batches are sorted over the whole set, so that they pad as little as it would."""
        parts, size = flatten(self.rows), CASES[self.name].large_batch
        encoder, flops = self.models["compiled"].encoder, self._row_flops
        loads = {
            1: in_arrival_order(
                encoder, sample_rows(parts, min(int(SMALL_FLOPS / flops), MOST_SMALL_ROWS)), 1
            )
        }
        if size > 1:
            ordered, count = sorted(parts, key=lambda row: row.length), len(parts) // size
            wanted = min(int(LARGE_FLOPS / flops / size), MOST_LARGE_BATCHES)
            starts = [size * ((2 * k + 1) * count // (2 * wanted)) for k in range(wanted)]
            loads[size] = [encoder.feed(ordered[start : start + size]) for start in starts]
        return loads

    def _from_raw_inputs(self) -> dict[str, Any]:
        """Seconds for `predict` and for the command, which also starts Python and loads."""
        count = int(SMALL_FLOPS / self._row_flops * len(self.rows) / len(flatten(self.rows)))
        rows, file = self.splits[2][:count], self.folder / "rows.jsonl"
        file.write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
        found: dict[str, Any] = {"raw_rows": len(rows), "predict": {}, "command": {}}
        for name, model in self.models.items():
            command = [sys.executable, "-m", "depthc", "run", self.folder / name, "--data", file]
            found["predict"][name] = _seconds(
                model.predict, [e.input for e in self.examples[:count]]
            )
            found["command"][name] = _seconds(
                subprocess.run, command, check=True, capture_output=True
            )
        return found

    def result(self, step: str, again: bool = False) -> Any:
        file = self.folder / f"{step}.json"
        if again or not file.exists():
            with contextlib.redirect_stdout(sys.stderr):  # The exporters print.
                found = getattr(self, step)()
            file.write_text(json.dumps(found, indent=1), encoding="utf-8")
        return json.loads(file.read_bytes())

    @property
    def folder(self) -> Path:
        (HOME / self.name).mkdir(parents=True, exist_ok=True)
        return HOME / self.name

    @cached_property
    def splits(self) -> Any:
        return CASES[self.name].splits(self.data)

    @cached_property
    def examples(self) -> list[Any]:
        return read_examples(self.splits[2])

    @cached_property
    def task(self) -> Any:
        return self.models["compiled"].task.suited(self.examples[0].input)

    @cached_property
    def rows(self) -> list[Any]:
        return encode_examples(self.task, self.models["compiled"].encoder, self.examples)

    @cached_property
    def models(self) -> dict[str, Any]:
        if not (self.folder / "dense").exists():
            case = CASES[self.name]
            depthc.compile(case.model, None, processor=case.processor).save(self.folder / "dense")
        return {
            n: depthc.load(self.folder / n, threads=self.threads) for n in ("compiled", "dense")
        }

    @cached_property
    def _row_flops(self) -> float:
        return float(work_done(self.models["dense"].manifest.plan, {}, self.rows)[1].mean())


def _plain(session: Any) -> Callable[[Any], Any]:
    names = [given.name for given in session.get_inputs()]
    return lambda feed: session.run(None, {name: feed[name] for name in names})


def _seconds(call: Callable[..., Any], *args: Any, **options: Any) -> float:
    return timeit.timeit(functools.partial(call, *args, **options), number=1)


def quality_table(entries: list[Entry]) -> Iterator[str]:
    yield "| task | rows | metric | dense | compiled | lost (95%) | agreement (95%) | FLOPs gain |"
    yield "|---" * 8 + "|"
    for entry in entries:
        if not (q := entry.result("score")):
            continue
        lost, agreed = (100 * np.array(q[f"{name}_interval"]) for name in ("drop", "agreement"))
        yield (
            f"| {entry.name} | {q['rows']:,} | {q['metric']} | {100 * q['original_score']:.2f} "
            f"| {100 * q['score']:.2f} | {100 * q['drop']:.2f} ({lost[0]:.2f} to {lost[1]:.2f}) "
            f"| {100 * q['agreement']:.1f} ({agreed[0]:.1f} to {agreed[1]:.1f}) "
            f"| {q['ideal']:.2f}x |"
        )


def speed_table(entries: list[Entry]) -> Iterator[str]:
    """Milliseconds a batch, and the call's gain over the best peer on ONNX Runtime, and of all."""
    peers = ["transformers.exporters", "Optimum", "OpenVINO"]
    ours = "ours, dense | plain ONNX Runtime | `fast(**inputs)`"
    yield f"| task | batch | {' | '.join(peers)} | {ours} | gain, same engine | gain, any engine |"
    yield "|---" * (7 + len(peers)) + "|"
    for entry in entries:
        for size, ms in entry.result("time")["loads"].items():
            cells = [
                f"{ms[n]:,.2f}" if n in ms else "none" for n in (*peers, "dense", "plain", "call")
            ]
            for among in (peers[:-1], peers):
                best = min((ms[name] for name in among if name in ms), default=None)
                cells.append(f"{best / ms['call']:.2f}x" if best else "none")
            yield f"| {entry.name} | {size} | {' | '.join(cells)} |"


def interface_table(entries: list[Entry]) -> Iterator[str]:
    yield "| task | inputs | `predict`, s | dense | `depthc run`, s | dense |\n" + "|---" * 6 + "|"
    for entry in entries:
        found = entry.result("time")
        cells = [
            f"{seconds:.2f}" for way in ("predict", "command") for seconds in found[way].values()
        ]
        yield f"| {entry.name} | {found['raw_rows']:,} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, metavar="DATA_DIR")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--again", nargs="+", choices=STEPS, default=())
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    names = [name for name in args.tasks if name in CASES]
    entries = functools.partial(map, lambda name: Entry(name, args.data, args.threads), names)
    for entry in entries():  # One at a time, so that each one's models are freed.
        for step in args.steps:
            entry.result(step, step in args.again)
    for step, table in (("score", quality_table), ("time", speed_table), ("time", interface_table)):
        if step in args.steps:
            print(*table(list(entries())), sep="\n", end="\n\n", flush=True)
    if "generation" in args.tasks and "time" in args.steps:
        script, text = Path(__file__).with_name("decoding.py"), args.data / "wikitext2/test.jsonl"
        options = ["--parts", "speed", "--rounds", "3", "--threads", str(args.threads)]
        subprocess.run([sys.executable, script, text, *options], check=True)


if __name__ == "__main__":
    main()
