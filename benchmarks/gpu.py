"""Half of the blocks skipped on a GPU, against the dense model under CUDA graphs. No downloads.

    python benchmarks/gpu.py [--target torch|tensorrt] [--precisions fp16 fp32]

The weights are random, so this measures speed and not quality. Each gate is computed in full, and
its bias is set so that half of the rows skip: each row by its own score, or all rows alike.
"""

from __future__ import annotations

import argparse
import copy
import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers as hf

import depthc
from depthc.backends.target import Target
from depthc.compiler.piece import MASK
from depthc.compiler.program import Program
from depthc.passes.pipeline import apply_policy
from depthc.sources import SourceModel

LARGE = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16}
LARGE |= {"intermediate_size": 4096}
MODELS = {
    "BERT-large": lambda: hf.BertForSequenceClassification(hf.BertConfig(**LARGE)),
    "ViT-L/16": lambda: hf.ViTForImageClassification(hf.ViTConfig(**LARGE)),
}
ROWS, LENGTH = 32, 128


def inputs_for(model: Any, rows: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(rows)
    if model.main_input_name == "pixel_values":
        return {"pixel_values": rng.standard_normal((rows, 3, 224, 224), np.float32)}
    ids = rng.integers(1000, 30000, (rows, LENGTH))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}


@torch.no_grad()
def half_skipping(captured: Program, feed: Any, span: int, by_row: bool) -> depthc.Policy:
    """A gate on every `span` blocks. Rows that go alike skip the first, the third and so on."""
    program, skips = captured.to("cuda"), []
    state = program.embed(program.tensors(feed))
    for number, first in enumerate(range(0, len(program.body), span)):
        gate = depthc.PooledLinear(state.hidden.shape[-1]).cuda()
        scores = gate(state.hidden, state.read(MASK)).flatten()
        gate.linear.bias -= scores.quantile(0.5) if by_row else (-1) ** number * 1e3
        runs = gate(state.hidden, state.read(MASK)).flatten() > 0
        state = state.on_rows(runs, torch.nn.Sequential(*program.body[first : first + span]))
        skips.append(depthc.Skip(range(first, first + span), gate.cpu()))
    captured.to("cpu")
    return depthc.Policy(*skips)


@torch.no_grad()
def graphed(model: Any, feed: dict[str, np.ndarray]) -> Callable[[Any], Any]:
    """transformers' own forward as one CUDA graph, from host memory to host memory as ours is."""
    pinned = {name: torch.from_numpy(array).pin_memory() for name, array in feed.items()}

    def forward() -> torch.Tensor:
        inputs = {name: tensor.cuda(non_blocking=True) for name, tensor in pinned.items()}
        if "attention_mask" in inputs:  # Made here, because transformers would read it on the host.
            inputs["attention_mask"] = inputs["attention_mask"][:, None, None] > 0
        return model(**inputs).logits

    with torch.cuda.stream(torch.cuda.Stream()):
        forward()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logits = forward()

    def run(given: dict[str, np.ndarray]) -> Any:
        for name, array in given.items():
            pinned[name].numpy()[...] = array
        graph.replay()
        return logits.cpu()

    return run


def milliseconds(runners: dict[str, Any], feed: Any, rounds: int) -> dict[str, float]:
    """The median between two CUDA events. The second follows the answer's arrival on the host."""
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(3 + rounds):
        for name, run in runners.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            run(feed)
            end.record()
            end.synchronize()
            times[name].append(start.elapsed_time(end))
    return {name: float(np.median(own[3:])) for name, own in times.items()}


def measure(name: str, args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    model = MODELS[name]().eval()
    shapes = depthc.Shapes(ROWS, LENGTH if model.main_input_name == "input_ids" else None)
    target = Target(args.target, shapes=shapes, device="cuda" if args.target == "torch" else "cpu")
    captured = target.admit(SourceModel(model).capture(None, None))
    policies = {"dense": depthc.Policy()} | {
        f"{24 // span} gates, {'by row' if by_row else 'alike'}": half_skipping(
            captured, inputs_for(model, ROWS), span, by_row
        )
        for span in args.spans
        for by_row in (False, True)
    }
    programs = {label: apply_policy(captured, policy) for label, policy in policies.items()}
    for precision in args.precisions:
        engines = {
            k: replace(target, precision=precision).build(p).engine for k, p in programs.items()
        }
        peer = copy.deepcopy(model).to("cuda", torch.float32 if precision == "fp32" else torch.half)
        for rows in (1, ROWS):
            feed = inputs_for(model, rows)
            ours = {k: e for k, e in engines.items() if rows > 1 or "by row" not in k}
            runners = {"transformers": graphed(peer, feed)} | {k: e.run for k, e in ours.items()}
            times = milliseconds(runners, feed, args.rounds)
            best = min(times["transformers"], times["dense"])
            for label, taken in times.items():
                route = ours[label].run(feed).get("depthc_route") if label in ours else None
                figures = {"ms": round(taken, 3), "gain": round(best / taken, 2)}
                figures["skipped"] = 0 if route is None else round(1 - float(route.mean()), 2)
                print(name, precision, f"batch {rows}", label, json.dumps(figures), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", default="torch", choices=["torch", "tensorrt"])
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=list(MODELS))
    parser.add_argument("--precisions", nargs="+", default=["fp16", "fp32"])
    parser.add_argument("--spans", nargs="+", type=int, default=[1, 6], help="blocks a gate")
    parser.add_argument("--rounds", type=int, default=30)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU here")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; random weights, set gates")
    for name in args.models:
        measure(name, args)


if __name__ == "__main__":
    main()
