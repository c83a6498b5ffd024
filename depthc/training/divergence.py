"""How far a model's outputs are from the original's, in a way that suits each task."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from depthc.runtime import tasks
from depthc.runtime.tasks.rows import EMBEDDING_OUTPUT

_TAG_TEMPERATURE = 2  # A tagger is sure of nearly everything, and how sure is what exits need.
_USUAL_TOKENS = 16
_NO_CHANCE = -1e4


def taught_outputs(task: tasks.Task, outputs: list[str]) -> list[str]:
    return [EMBEDDING_OUTPUT] if isinstance(task, tasks.Embedder) else outputs


def divergence(
    task: tasks.Task, found: Mapping[str, Tensor], wanted: Mapping[str, Tensor], real: Tensor
) -> Tensor:
    """One number a row; 0 where the two are equal. `real` marks the tokens."""
    pairs = [
        (found[name].float(), wanted[name].float()) for name in taught_outputs(task, [*wanted])
    ]
    match task:
        case tasks.Embedder():
            return 1 - functional.cosine_similarity(*pairs[0])
        case tasks.Tagger():
            return (between_tags(*pairs[0]) * real).sum(1) / _USUAL_TOKENS
        case tasks.Answerer():
            masked = ([side.masked_fill(~real, _NO_CHANCE) for side in pair] for pair in pairs)
            return torch.stack([_between(*pair) for pair in masked]).sum(0)
        case tasks.Detector():
            (ours, theirs), boxes = pairs[:2]
            has_no_object = theirs.shape[2] > len(task.labels)
            is_object = (
                1 - theirs.softmax(2)[..., -1] if has_no_object else theirs.sigmoid().amax(2)
            )
            classes = _between(ours, theirs) if has_no_object else _between_flags(ours, theirs)
            return (classes + is_object * (boxes[0] - boxes[1]).abs().sum(2)).mean(1)
        case tasks.Segmenter():
            return _between(*(side.flatten(2).transpose(1, 2) for side in pairs[0])).mean(1)
        case tasks.Classifier():
            return (_between_flags if task.multi_label else _between)(*pairs[0])
    return (pairs[0][0] - pairs[0][1]).square().sum(1)


def between_tags(found: Tensor, wanted: Tensor) -> Tensor:
    return _between(found / _TAG_TEMPERATURE, wanted / _TAG_TEMPERATURE)


def between_ends(found: Tensor, wanted: Tensor) -> Tensor:
    """For a lone token's logits as a span's start and end: whether each is high."""
    return _between_flags(found, wanted)


def _between(found: Tensor, wanted: Tensor) -> Tensor:
    ours, theirs = (side.log_softmax(-1) for side in (found, wanted))
    return functional.kl_div(ours, theirs, reduction="none", log_target=True).sum(-1)


def _between_flags(found: Tensor, wanted: Tensor) -> Tensor:
    return _between(*(torch.stack([x, torch.zeros_like(x)], -1) for x in (found, wanted))).sum(-1)
