"""A model and its tokenizer, from a hub name or a folder. No code is run from either."""

from __future__ import annotations

import copy
from typing import Any

import torch
import transformers
from torch import nn

from depthc.compiler.precision import MOST_COPIED_WEIGHTS
from depthc.errors import CaptureError, summary_of


def load_model(name: str) -> nn.Module:
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        saved_as = getattr(transformers, (config.architectures or ["AutoModel"])[0])
        with torch.device("meta"):
            empty = getattr(saved_as, "from_config", saved_as)(copy.deepcopy(config))
        large = empty.num_parameters() > MOST_COPIED_WEIGHTS
        model, loading = saved_as.from_pretrained(
            name, dtype="auto" if large else torch.float32, output_loading_info=True
        )
    except Exception as error:
        raise CaptureError(
            f"Cannot load the model {name!r} ({summary_of(error)}). Expected a hub name, or a "
            "folder written by save_pretrained."
        ) from error
    if missing := sorted(loading["missing_keys"]):
        raise CaptureError(
            f"{name!r} has no weights for {', '.join(missing[:3])}, which would be random. "
            "Load the model yourself with the class that fits it, and pass the object."
        )
    return model


def load_tokenizer(name: str) -> Any:
    """None where the model was saved without one."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError):
        return None
    # Without its files, transformers builds a tokenizer that knows only the special tokens.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_tokens) else None
