"""The time and memory of compiling Llama 3.2 3B's shape, with random bf16 weights, to int4.

    python benchmarks/large_compile.py [--blocks N]

The peak is the whole process's, so it includes the model itself.
"""

from __future__ import annotations

import argparse
import json
import resource
import time

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import depthc


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--blocks", type=int, default=28)
    config = LlamaConfig(
        vocab_size=128_256,
        hidden_size=3072,
        intermediate_size=8192,
        num_hidden_layers=parser.parse_args().blocks,
        num_attention_heads=24,
        num_key_value_heads=8,
        max_position_embeddings=131_072,
        tie_word_embeddings=True,
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    start = time.perf_counter()
    fast = depthc.compile(model, None, precision="int4")
    seconds = time.perf_counter() - start
    fast.generate([[1, 2, 3]], max_new_tokens=4)
    found = {
        "weights": model.num_parameters(),
        "seconds": seconds,
        "peak GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
        "file GB": (fast.folder / "model.onnx.data").stat().st_size / 1e9,
    }
    print(json.dumps(found))


if __name__ == "__main__":
    main()
