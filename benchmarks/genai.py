"""The dense peer for language models: onnxruntime-genai, with its own builder's defaults."""

from __future__ import annotations

import json
import math
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import snapshot_download

import depthc.runtime  # noqa: F401  It switches ONNX Runtime's telemetry off, so it comes first.

# isort: split
import onnxruntime_genai as genai


class GenAi:
    """With `last_only` its head reads the last token alone: faster, and no good for scoring."""

    def __init__(
        self, model: str, precision: str, folder: Path, threads: int, last_only: bool
    ) -> None:
        folder = folder / ("genai-last" if last_only else "genai")
        if not (folder / "genai_config.json").exists():
            source = snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt"])
            builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu"]
            builder += ["-i", source, "-o", folder, "-p", precision, "-c", folder / "cache"]
            builder += ["--extra_options", f"prune_lm_head={str(last_only).lower()}"]
            subprocess.run(builder, check=True, stdout=sys.stderr)
        config = genai.Config(str(folder))
        # Its threads would otherwise spin on after a call, while the next engine is being timed.
        options = {"intra_op_num_threads": threads, "session.force_spinning_stop": "1"}
        config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
        self.model = genai.Model(config)

    def steps(self, count: int, prompts: Sequence[Sequence[int]]) -> Iterator[None]:
        generator = self._reading(prompts, count)
        for _ in range(count):
            generator.generate_next_token()
            yield

    def perplexity(self, windows: Sequence[Sequence[int]]) -> float:
        losses = []
        for window in windows:
            logits = torch.from_numpy(self._reading([window[:-1]], 1).get_output("logits")[0])
            wanted = torch.tensor(window[1:])
            losses.append(torch.nn.functional.cross_entropy(logits, wanted, reduction="none"))
        return math.exp(torch.cat(losses).mean())

    def _reading(self, prompts: Sequence[Sequence[int]], count: int) -> genai.Generator:
        settings, length = genai.GeneratorParams(self.model), len(prompts[0]) + count
        settings.set_search_options(
            do_sample=False, min_length=length, max_length=length, batch_size=len(prompts)
        )
        generator = genai.Generator(self.model, settings)
        generator.append_tokens(np.array(prompts, np.int32))
        return generator
