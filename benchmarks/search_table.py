"""The search beside its controls and routers, over data sets, search spaces, formats and models.

    python benchmarks/search_table.py DATA_DIR [--limit N] [--simulations N]

Each search resumes from its folder. Run it again on an idle machine for the routers' latency.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from finetune import CACHE

import depthc

TUNED, BASE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"
FILES = {
    "ARC-Easy": "arc_easy/validation.jsonl",
    "ARC-Challenge": "arc_challenge/validation.jsonl",
    "MATH": "math500/test.jsonl",
}
TASKS = {"ARC-Easy": "choice", "ARC-Challenge": "choice", "MATH": "short-answer"}
SPACES = ("joint", "skip", "repeat")
ROWS = [
    *((TUNED, "ARC-Easy", "choice", space) for space in SPACES),
    (TUNED, "ARC-Easy", "letter", "joint"),
    (BASE, "ARC-Easy", "choice", "joint"),
    *((TUNED, name, TASKS[name], space) for name in list(FILES)[1:] for space in SPACES),
]
COLUMNS = ["original", *(f"{name}_with_answer_key" for name in ("search", "random", "sampling"))]
COLUMNS += ["original_held_out", "held_out", "routers"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, metavar="DATA_DIR")
    parser.add_argument("--limit", type=int, default=48, help="questions, in each part")
    parser.add_argument("--maths-limit", type=int, default=16)
    parser.add_argument("--simulations", type=int, default=50)
    parser.add_argument("--rows", nargs="+", type=int, default=range(len(ROWS)))
    args = parser.parse_args()
    for model, name, task, space in (ROWS[row] for row in args.rows):
        limit = args.maths_limit if name == "MATH" else args.limit
        settings = {"task": task, "space": space, "limit": limit, "simulations": args.simulations}
        label = [Path(model).name, name, *map(str, settings.values())]
        output, routers = CACHE / "search" / "-".join(label), space == "joint"
        found = depthc.search(
            model, args.data / FILES[name], output=output, routers=routers, **settings
        )
        accuracy, measured = found.report["accuracy"], found.report.get("routers")
        cells = [f"{100 * accuracy[key]:.0f}" if key in accuracy else "" for key in COLUMNS]
        cells += [f"{found.report['usage']['mean_depth']:.1f}"]
        cells += (
            [f"{measured['mean_blocks']:.1f}", f"{measured['speedup']['median']:.2f}x"]
            if measured
            else []
        )
        print("|", " | ".join(label[:4] + cells), "|", flush=True)


if __name__ == "__main__":
    main()
