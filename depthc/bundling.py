"""Puts an artifact in a folder with the runtime and samples, for a device that has little else."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from depthc.errors import ArtifactError, DataError
from depthc.evaluation.data import Columns, Example, read_examples
from depthc.evaluation.encoding import encode_examples
from depthc.evaluation.running import in_arrival_order, mean_blocks, sample_rows
from depthc.runtime import edge
from depthc.runtime.folders import check_unused, new_folder
from depthc.runtime.generation import left_padded
from depthc.runtime.loader import load
from depthc.runtime.model import CompiledModel
from depthc.runtime.samples import Arrays, Samples, sample_outputs

_SHIPPED = ("__init__.py", "errors.py", "spans.py", "runtime/**/*.py")
_MAIN = """import sys
from pathlib import Path

from depthc.runtime.edge import main

sys.exit(main(Path(__file__).parent))
"""
_ROWS, _PROMPTS, _PROMPT_TOKENS = 64, 16, 32


def bundle(
    artifact: str | os.PathLike[str],
    data: Any,
    path: str | os.PathLike[str],
    *,
    baseline: str | os.PathLike[str] | None = None,
    batch_sizes: Sequence[int] = (1, 8),
    text_columns: str | Sequence[str] = (),
    label_column: str | None = None,
) -> None:
    """Write a folder that `python3 FOLDER` verifies and benchmarks, with numpy and the engine.

    Args:
        data: Rows as Budget takes them, or a dict of the model's input arrays. 64 are drawn.
        baseline: The dense model's artifact for the same target, to time beside it.
    """
    folder, fast = Path(path), load(artifact, engine="onnxruntime")
    check_unused(folder)
    models = {edge.ARTIFACT: fast}
    if baseline is not None:
        models[edge.BASELINE] = dense = load(baseline, engine="onnxruntime")
        if (dense.manifest.target, dense.manifest.signature) != (
            fast.manifest.target,
            fast.manifest.signature,
        ):
            raise ArtifactError(
                "The baseline must be the same model, with the same target and shapes."
            )
    feeds = _feeds(fast, data, Columns(text_columns, label_column), sorted(set(batch_sizes)))
    blocks = mean_blocks([path for feed in feeds for path in fast.trace(**feed).paths])
    samples = Samples(feeds, [sample_outputs(fast, fast.engine, feed) for feed in feeds], blocks)
    with new_folder(folder) as staged:
        _fill(staged, models, samples)


def _fill(folder: Path, models: Mapping[str, CompiledModel], samples: Samples) -> None:
    package = Path(__file__).parent
    for source in (file for pattern in _SHIPPED for file in package.glob(pattern)):
        copy = folder / source.relative_to(package.parent)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, copy)
    (folder / "__main__.py").write_text(_MAIN, encoding="utf-8")
    samples.write(folder)
    for name, model in models.items():
        model.save(folder / name)


def _feeds(fast: CompiledModel, data: Any, columns: Columns, sizes: Sequence[int]) -> list[Arrays]:
    signature, feeds = fast.manifest.signature, list[Arrays]()
    for size in sizes:
        if isinstance(data, Mapping) and signature.inputs[0].name in data:
            whole = signature.prepare(data)
            rows = sample_rows(range(len(whole[signature.inputs[0].name])), _ROWS, size)
            parts = (rows[start : start + size] for start in range(0, len(rows), size))
            feeds += [{name: array[part] for name, array in whole.items()} for part in parts]
        else:
            feeds += _from_examples(fast, read_examples(data, columns), size)
    return feeds


def _from_examples(fast: CompiledModel, examples: Sequence[Example], size: int) -> list[Arrays]:
    if fast.manifest.language is None:
        task = fast.task.suited(examples[0].input)
        rows = encode_examples(task, fast.encoder, sample_rows(examples, _ROWS, size))
        return in_arrival_order(fast.encoder, rows, size)
    longest = min(_PROMPT_TOKENS, (fast.manifest.signature.max_length or 2 * _PROMPT_TOKENS) // 2)
    starts = (fast.encoder.whole(example.input)[:longest] for example in examples)
    if not (prompts := [ids for ids in starts if len(ids) > 1]):
        raise DataError("The data has no text of two tokens or more.")
    prompts = sample_rows(prompts, _PROMPTS, size)
    padded = (left_padded(prompts[start : start + size]) for start in range(0, len(prompts), size))
    return [{"input_ids": ids, "attention_mask": mask} for ids, mask in padded]
