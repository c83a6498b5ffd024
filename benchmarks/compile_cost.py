"""Time and peak memory of compiling a given policy, beside transformers.exporters.

    python benchmarks/compile_cost.py

Each job runs in a fresh process, from a model's folder to a saved ONNX file. The clock starts
once torch and the model's own class are imported, which both sides need.
"""

from __future__ import annotations

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

JOBS = ["transformers.exporters", "chain", "a gate on every block"]


def run_job(job: str, model: Path) -> dict[str, float]:
    import transformers

    config = transformers.AutoConfig.from_pretrained(model)
    getattr(transformers, config.architectures[0])
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        if job == "transformers.exporters":
            from peers import export_with_transformers

            export_with_transformers(model, Path(folder), "fp32")
        else:
            from policies import gates_on_every_block

            import depthc

            gated = gates_on_every_block(config.hidden_size, [True] * config.num_hidden_layers)
            depthc.compile(model, None if job == "chain" else gated).save(folder)
        seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux gives kilobytes.
    return {"seconds": seconds, "peak MB": peak / 1e6}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    # Not imported from finetune.py: children would start with this process's peak memory.
    cached = Path.home() / ".cache" / "depthc" / "bert-base-sst2"
    parser.add_argument("--model", type=Path, default=cached, help="a model's folder")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--job", choices=JOBS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        print(json.dumps(run_job(args.job, args.model)))
        return
    runs: dict[str, list[dict[str, float]]] = {job: [] for job in JOBS}
    for job in JOBS * args.rounds:
        command = [sys.executable, __file__, "--model", args.model, "--job", job]
        runs[job].append(json.loads(subprocess.check_output(command).splitlines()[-1]))
    print(f"weights: {(args.model / 'model.safetensors').stat().st_size / 1e6:.0f} MB")
    for job, found in runs.items():
        medians = {key: round(statistics.median(run[key] for run in found), 1) for key in found[0]}
        print(f"{job}: {medians}")


if __name__ == "__main__":
    main()
