"""The outputs that a transformers model is compiled to give, and the task that they serve."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from depthc.compiler.graphs import dims, results
from depthc.compiler.program import Program
from depthc.runtime import tasks
from depthc.runtime.tasks.rows import EMBEDDING_OUTPUT


class Finish(nn.Module):
    """Beside logits, hidden states are left out. An embedder gains its pooled embedding."""

    def __init__(self, pooling: nn.Module | None) -> None:
        super().__init__()
        self.pooling = pooling

    def forward(
        self, outputs: dict[str, Tensor], inputs: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        if "logits" in outputs:
            return {name: x for name, x in outputs.items() if "hidden_state" not in name}
        if self.pooling is None or "last_hidden_state" not in outputs:
            return outputs
        hidden = outputs["last_hidden_state"]
        mask = inputs.get("attention_mask", hidden.new_ones(hidden.shape[:2]))
        return outputs | {EMBEDDING_OUTPUT: self.pooling(hidden, mask != 0)}


def task_of(program: Program, config: Any, processor: Any) -> tasks.Task | None:
    """From the outputs' names and shapes. None where they do not settle it."""
    outputs, names = program.signature.outputs, getattr(config, "id2label", None) or {}
    shape = dims(results(program.head.piece.graph)[0])

    def labels(count: int) -> list[str]:
        return [str(names.get(index, index)) for index in range(count)]

    if EMBEDDING_OUTPUT in outputs:
        return tasks.Embedder()
    if outputs == ["start_logits", "end_logits"]:
        return tasks.Answerer()
    if outputs[:2] == ["logits", "pred_boxes"] and shape[2] - len(names) in (0, 1):
        return tasks.Detector(labels(len(names)))
    if len(outputs) > 1 or program.origin.generates:
        return None
    if len(shape) == 4 and shape[1] == len(names):
        return tasks.Segmenter(
            labels(len(names)), int(bool(getattr(processor, "do_reduce_labels", 0)))
        )
    if len(shape) == 3 and shape[2] == len(names) and program.signature.per_token_outputs:
        return tasks.Tagger(labels(len(names)))
    problem = getattr(config, "problem_type", None)
    multi_label = problem == "multi_label_classification"
    if shape[1:] == (1,) and not multi_label:
        return tasks.Regressor()
    if len(shape) != 2 or not isinstance(shape[1], int) or problem == "regression":
        return None
    return tasks.Classifier(labels(shape[1]), multi_label)
