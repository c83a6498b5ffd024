"""What the host's dispatcher, and a path that is an input, cost on a CPU. BERT-base at batch 1.

python benchmarks/dispatching.py TEXT_FILE
"""

from __future__ import annotations

import argparse
import functools
from pathlib import Path
from typing import Any

import transformers as hf
from policies import gates_on_every_block

import depthc
from depthc.evaluation.data import read_examples
from depthc.evaluation.running import in_arrival_order, sample_rows
from depthc.runtime.timer import speedup, time_in_turn

MODEL = "google-bert/bert-base-uncased"
PATH = "0-3,5,(6-7)x2,8-11"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, metavar="TEXT_FILE")
    args = parser.parse_args()
    model = hf.AutoModelForSequenceClassification.from_pretrained(MODEL)
    build = functools.partial(
        depthc.compile, model, processor=hf.AutoTokenizer.from_pretrained(MODEL), threads=2
    )
    chain = build(PATH)
    rows = chain.encoder.encode(
        [example.input for example in sample_rows(read_examples(args.text), 64)]
    )
    feeds = in_arrival_order(chain.encoder, rows, 1)

    def compare(label: str, ours: Any, plain: Any) -> None:
        seconds = time_in_turn({"ours": ours, "plain": plain}, feeds, 3)
        extra = speedup(seconds["ours"], seconds["plain"])["median"] - 1
        print(f"{label}: {1e3 * seconds['plain'].mean():.1f} ms and {extra:+.1%}", flush=True)

    any_path = build(depthc.AnyPath())
    compare(
        "a path as an input, over its chain",
        lambda f: any_path(**f, path=PATH),
        lambda f: chain(**f),
    )
    for span in (1, 3):
        every_other = [number % 2 == 0 for number in range(12 // span)]
        fast = build(gates_on_every_block(768, every_other, span), target="tensorrt")
        staged = depthc.load(fast.folder, engine="onnxruntime", threads=2).engine
        compare(f"{12 // span} gates, staged over single", staged.run, staged.lowered("single").run)


if __name__ == "__main__":
    main()
