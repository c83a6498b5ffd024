"""What serving costs besides the model: starting, calling, many rows and many threads.

    python benchmarks/serving.py ARTIFACT TEXTS

ARTIFACT is timed for its start. The rest uses a small random BERT with its tokenizer, so that our
own share is as large as it can be. TEXTS is a data file of at least 6,000 texts.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import contextlib
import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import transformers

import depthc
from depthc.evaluation.data import read_examples
from depthc.runtime.timer import time_in_turn

DEPTHC = [sys.executable, "-m", "depthc"]
FIRST_ANSWER = "import sys, depthc; depthc.load(sys.argv[1]).predict('A fine film.'); "
FIRST_ANSWER += "assert 'torch' not in sys.modules"
FIT_ROWS, RUN_ROWS, CALLS, THREADS = 600, 20_000, 100_000, 8


def measured(*command: Any) -> dict[str, float]:
    start, peak = time.perf_counter(), 0
    child = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    while child.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            peak = max(peak, child.memory_info().rss)
        time.sleep(0.01)
    if child.returncode > 1:  # 1 is bench's verdict.
        raise RuntimeError(f"{command} failed")
    return {"seconds": round(time.perf_counter() - start, 2), "peak MB": round(peak / 1e6)}


def small_model(artifact: Path, folder: Path) -> Path:
    tokenizer = transformers.AutoTokenizer.from_pretrained(artifact)
    sizes = {"hidden_size": 48, "num_hidden_layers": 4, "intermediate_size": 96}
    config = transformers.BertConfig(vocab_size=len(tokenizer), initializer_range=0.2, **sizes)
    transformers.set_seed(0)
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def growth(model: Path, texts: list[str], folder: Path) -> dict[str, Any]:
    def file_of(count: int) -> Path:
        lines = (json.dumps({"text": t}) for t in itertools.islice(itertools.cycle(texts), count))
        (folder / "rows.jsonl").write_text("\n".join(lines), encoding="utf-8")
        return folder / "rows.jsonl"

    found = {}
    for times in (1, 10):
        rows, fast = FIT_ROWS * times, folder / f"fast-{times}"
        found[f"compile {rows}"] = measured(
            *DEPTHC, "compile", model, "--data", file_of(rows), "-o", fast
        )
        fast, rows = folder / "fast-1", RUN_ROWS * times
        found[f"run {rows}"] = measured(*DEPTHC, "run", fast, "--data", file_of(rows))
        found[f"bench {rows // 10}"] = measured(
            *DEPTHC, "bench", fast, "--data", file_of(rows // 10)
        )
    return found


def calling(model: Path, texts: list[str]) -> dict[str, Any]:
    fast = depthc.compile(model, depthc.Skip(1, depthc.PooledLinear(48)), threads=1)
    feeds = [fast.encoder.feed([row]) for row in fast.encoder.encode(texts[:500])]
    runners = {
        "call": lambda feed: fast(**feed),
        "plain": lambda f: fast.engine.session.run(None, f),
    }
    seconds = time_in_turn(runners, feeds, 3)
    expected, resident, wrong = [fast(**feed).logits for feed in feeds], [], 0
    with concurrent.futures.ThreadPoolExecutor(THREADS) as pool:
        for _ in range(CALLS // len(feeds)):
            answers = pool.map(lambda feed: fast(**feed).logits, feeds)
            wrong += len(feeds) - sum(map(np.array_equal, answers, expected))
            resident.append(round(psutil.Process().memory_info().rss / 1e6))
    return {
        "ms a call": {name: 1e3 * float(times.mean()) for name, times in seconds.items()},
        "answers that differ": int(wrong),
        "MB after a tenth of the calls, and all": [resident[len(resident) // 10], resident[-1]],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("artifact", type=Path)
    parser.add_argument("texts", type=Path)
    parser.add_argument("--parts", nargs="+", default=["start", "calls", "growth"])
    args, found = parser.parse_args(), dict[str, Any]()
    texts = [example.input for example in read_examples(args.texts)]
    with tempfile.TemporaryDirectory() as work:
        model = small_model(args.artifact, Path(work, "model"))
        if "start" in args.parts:
            found["--help"] = [measured(*DEPTHC, "--help") for _ in range(3)]
            first = sys.executable, "-c", FIRST_ANSWER, args.artifact
            found["first answer"] = [measured(*first) for _ in range(3)]
        found |= calling(model, texts) if "calls" in args.parts else {}
        found |= growth(model, texts, Path(work)) if "growth" in args.parts else {}
    print(*(f"{name}: {figures}" for name, figures in found.items()), sep="\n")


if __name__ == "__main__":
    main()
