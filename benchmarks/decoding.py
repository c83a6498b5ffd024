"""Prefill, decoding and perplexity beside onnxruntime-genai, and what skipped blocks save.

    python benchmarks/decoding.py TEXT_FILE [--models NAME...] [--parts quality speed]

The engines take turns, prompt by prompt. The artifacts are kept, so a second run only measures.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from finetune import CACHE
from genai import GenAi
from transformers import AutoConfig

import depthc
from depthc.evaluation.language.tasks import read_task
from depthc.evaluation.language.timing import time_generation
from depthc.evaluation.report import environment
from depthc.runtime.generation import exactly

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
LOADS = ["1x32", "1x512", "8x64"]


def policies(model: str) -> dict[str, Any]:
    """Every third block is left out. Each gate is computed in full, but its bias settles it."""
    config = AutoConfig.from_pretrained(model)
    blocks = range(config.num_hidden_layers)
    gates = [depthc.SemanticGate(config.hidden_size, normed=True) for _ in blocks]
    for block, gate in zip(blocks, gates, strict=True):
        torch.nn.init.constant_(gate.score.bias, -9 if block % 3 == 1 else 9)
    return {
        "dense": None,
        "chain": depthc.Chain([block for block in blocks if block % 3 != 1]),
        "gates": [depthc.Skip(block, gates[block], per_token=True) for block in blocks],
    }


def measure(args: argparse.Namespace, model: str, precision: str) -> Iterator[tuple[str, Any]]:
    folder, ours = CACHE / f"{Path(model).name}-{precision}", {}
    for name in args.policies:
        if not (folder / name).exists():
            depthc.compile(model, policies(model)[name], precision=precision).save(folder / name)
        ours[name] = depthc.load(folder / name, threads=args.threads)
    genai = partial(GenAi, model, precision, folder, args.threads)
    text: Any = read_task(args.text, ours["dense"], "perplexity", args.windows)
    if "quality" in args.parts:
        theirs = genai(last_only=False).perplexity(text.rows)
        yield "perplexity", text.run(ours["dense"]).figures | {"genai": theirs}
    peer, options = genai(last_only=True), exactly(args.new_tokens)
    for load in args.loads if "speed" in args.parts else ():
        size, length = map(int, load.split("x"))
        prompts = [row[:length] for row in text.rows[:size]]
        starts: Any = {name: partial(m.decoding, options=options) for name, m in ours.items()}
        starts["genai"] = partial(peer.steps, args.new_tokens)
        seconds = time_generation(starts, [prompts], args.rounds)
        for phase, tokens in (("prefill", length), ("decode", args.new_tokens - 1)):
            times = {name: getattr(taken, phase)[:, 0] for name, taken in seconds.items()}
            found = {name: size * tokens / np.median(t) for name, t in times.items()}
            found["over genai"] = np.median(times["genai"] / times["dense"])
            for name in list(ours)[1:]:
                ideal = flops(ours["dense"], prompts[0], phase) / flops(
                    ours[name], prompts[0], phase
                )
                gain = np.median(times["dense"] / times[name])
                found |= {f"{name} ideal": ideal, f"{name} share": gain / ideal}
            yield f"{load} {phase}", {name: round(float(x), 3) for name, x in found.items()}


def flops(model: Any, prompt: list[int], phase: str) -> float:
    if phase == "prefill":
        return model.trace([prompt], logits_to_keep=1).flops[0]
    return model.generate([prompt], max_new_tokens=1, return_dict_in_generate=True).flops[0][0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, metavar="TEXT_FILE")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--precisions", nargs="+", default=["fp32", "int4"])
    parser.add_argument("--policies", nargs="+", default=["dense", "chain", "gates"])
    parser.add_argument("--parts", nargs="*", default=["quality", "speed"])
    parser.add_argument("--loads", nargs="+", default=LOADS, help="rows x prompt tokens")
    parser.add_argument("--windows", type=int, default=8, help="of 1,024 tokens, for perplexity")
    parser.add_argument("--new-tokens", type=int, default=33)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    print(json.dumps(environment(args.threads)))
    for model in args.models:
        for precision in args.precisions:
            for name, found in measure(args, model, precision):
                print(Path(model).name, precision, name, json.dumps(found), flush=True)


if __name__ == "__main__":
    main()
