"""Our multiple-choice scorer on an artifact, beside lm-eval on the artifact and on the original.

python benchmarks/harness_check.py ARTIFACT ARC_FILE [--limit N]
"""

from __future__ import annotations

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from lm_eval import evaluator, tasks
from lm_eval.models.huggingface import HFLM

import depthc
from depthc.evaluation.language.tasks import read_task
from depthc.harness import DepthcLM

# lm-eval's own arc_easy task, reading a local file.
ARC = {
    "task": "arc",
    "dataset_path": "json",
    "test_split": "train",
    "output_type": "multiple_choice",
    "doc_to_text": "Question: {{question}}\nAnswer:",
    "doc_to_choice": "choices",
    "doc_to_target": "answer",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("artifact", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--limit", type=int, default=40)
    args = parser.parse_args()
    fast: Any = depthc.load(args.artifact)
    task: Any = read_task(args.data, fast, "choice", args.limit)
    ours = task.run(fast)
    print("depthc", json.dumps(ours.figures))
    original = HFLM(fast.manifest.source.name, device="cpu", dtype="float32", batch_size=16)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "drawn.json")
        rows = [{"question": q.text, "choices": q.choices, "answer": q.answer} for q in task.rows]
        file.write_text(json.dumps(rows))
        config = ARC | {"dataset_kwargs": {"data_files": str(file), "cache_dir": folder}}
        for name, model in {"artifact": DepthcLM(args.artifact), "original": original}.items():
            loaded = tasks.TaskManager(include_defaults=False).load([config])
            found = evaluator.evaluate(model, loaded, bootstrap_iters=0)
            scores = [[r[0] for r in one["filtered_resps"]] for one in found["samples"]["arc"]]
            same = sum(
                s.index(max(s)) == pick for s, pick in zip(scores, ours.answers, strict=True)
            )
            print("lm-eval on the", name, found["results"]["arc"], f"{same} picks as ours")


if __name__ == "__main__":
    main()
