"""A sentence embedder's own pooling and normalization, from its sentence-transformers files."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor, cat, nn
from transformers.utils import cached_file

from depthc.errors import CaptureError, summary_of
from depthc.policies.gates import first_token

_ACTIVATIONS = {"Identity": nn.Identity, "Tanh": nn.Tanh, "ReLU": nn.ReLU, "GELU": nn.GELU}
# Each mode's weight for a token, from 1 on the real ones. Embeddings are joined in this order.
_WEIGHTS: dict[str, Callable[[Tensor], Tensor]] = {
    "cls": first_token,
    "max": lambda real: real,
    "mean": lambda real: _shares(real),
    "mean_sqrt_len_tokens": lambda real: real * real.sum(1, keepdim=True).clamp(min=1).rsqrt(),
    "weightedmean": lambda real: _shares(real * real.cumsum(1)),
    "lasttoken": lambda real: real * (real.cumsum(1) == real.sum(1, keepdim=True)),
}


class Pooling(nn.Module):
    def __init__(self, modes: list[str], after: list[nn.Module], max_length: int | None) -> None:
        super().__init__()
        self.modes, self.after, self.max_length = modes, nn.Sequential(*after), max_length

    def forward(self, hidden: Tensor, mask: Tensor) -> Tensor:
        def pooled(mode: str) -> Tensor:
            if mode == "max":
                return hidden.masked_fill(~mask.unsqueeze(2), -1e4).amax(1)
            return (_WEIGHTS[mode](mask.to(hidden.dtype)).unsqueeze(1) @ hidden).flatten(1)

        parts = list(map(pooled, self.modes))
        return self.after(cat(parts, 1) if parts[1:] else parts[0])


class _Normalize(nn.Module):
    def forward(self, embedding: Tensor) -> Tensor:
        return embedding / embedding.pow(2).sum(1, keepdim=True).sqrt().clamp(min=1e-12)


def read_pooling(name: str) -> Pooling | None:
    """None for a model that has no such files. Their classes are only named, never imported."""
    if (steps := _settings(name, "modules.json")) is None:
        return None
    modes, after = list[str](), list[nn.Module]()
    try:
        for kind, folder in ((step["type"].rpartition(".")[2], step["path"]) for step in steps):
            if kind == "Pooling":
                modes = _modes(_settings(name, f"{folder}/config.json"))
            elif kind == "Dense":
                after += _dense(name, folder)
            elif kind == "Normalize":
                after.append(_Normalize())
            elif kind != "Transformer":
                raise ValueError(f"it has a {kind} step")
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise CaptureError(
            f"Cannot follow the modules.json of {name!r} ({summary_of(error)}). Expected Pooling, "
            "then any Dense steps with safetensors weights, and Normalize."
        ) from error
    limit = (_settings(name, "sentence_bert_config.json") or {}).get("max_seq_length")
    return Pooling(modes, after, limit) if modes else None


def _modes(config: dict[str, Any]) -> list[str]:
    named = config.get("pooling_mode")
    if named is None:
        flags = ("pooling_mode_{}", "pooling_mode_{}_token", "pooling_mode_{}_tokens")
        named = [mode for mode in _WEIGHTS if any(config.get(f.format(mode)) for f in flags)]
    modes = [named] if isinstance(named, str) else list(named)
    if not modes or not set(modes) <= set(_WEIGHTS):
        raise ValueError(f"its pooling is {modes}")
    return modes


def _dense(name: str, folder: str) -> list[nn.Module]:
    config = _settings(name, f"{folder}/config.json")
    weights = safetensors.torch.load_file(str(cached_file(name, f"{folder}/model.safetensors")))
    linear = nn.Linear(1, 1, config["bias"])
    for key, weight in weights.items():
        setattr(linear, key.removeprefix("linear."), nn.Parameter(weight.float()))
    return [linear, _ACTIVATIONS[config["activation_function"].rpartition(".")[2]]()]


def _settings(name: str, file: str) -> Any:
    try:
        found = cached_file(name, file)
    except OSError:
        return None
    return found and json.loads(Path(found).read_bytes())


def _shares(weights: Tensor) -> Tensor:
    return weights / weights.sum(1, keepdim=True).clamp(min=1)
