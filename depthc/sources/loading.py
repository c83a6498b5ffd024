"""A model and its processor, from a hub name or a folder. No code is run from either, unasked."""

from __future__ import annotations

import copy
from typing import Any

import torch
import transformers
from torch import nn

from depthc.compiler.precision import MOST_COPIED_WEIGHTS
from depthc.errors import CaptureError, summary_of
from depthc.sources.backbones import without_timm


def load_model(name: str, trusted: bool = False) -> nn.Module:
    """Only if it is `trusted` may a model bring code of its own."""
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trusted)
        saved_as, options = _class_of(config, trusted), without_timm(config)
        own_code = {"trust_remote_code": trusted} if hasattr(saved_as, "from_config") else {}
        with torch.device("meta"):
            empty = getattr(saved_as, "from_config", saved_as)(copy.deepcopy(config), **own_code)
        large = empty.num_parameters() > MOST_COPIED_WEIGHTS
        model, loading = saved_as.from_pretrained(
            name,
            dtype="auto" if large else torch.float32,
            output_loading_info=True,
            **options,
            **own_code,
        )
    except Exception as error:
        raise CaptureError(
            f"Cannot load the model {name!r} ({summary_of(error)}). Expected a hub name, or a "
            "folder written by save_pretrained. One with code of its own needs --trust-remote-code."
        ) from error
    if missing := sorted(loading["missing_keys"]):
        raise CaptureError(
            f"{name!r} has no weights for {', '.join(missing[:3])}, which would be random. "
            "Load the model yourself with the class that fits it, and pass the object."
        )
    return model


def _class_of(config: Any, trusted: bool) -> Any:
    saved_as = (config.architectures or ["AutoModel"])[0]
    own = getattr(config, "auto_map", {}).items() if trusted else ()
    return getattr(
        transformers, next((a for a, c in own if str(c).endswith(f".{saved_as}")), saved_as)
    )


def load_image_processor(name: str, trusted: bool = False) -> Any:
    """None where the model was saved without one."""
    try:
        return transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=trusted)
    except (OSError, ValueError, ImportError):
        return None


def load_tokenizer(name: str, trusted: bool = False) -> Any:
    """None where the model was saved without one."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trusted)
    except (OSError, ValueError):
        return None
    # Without its files, transformers builds a tokenizer that knows only the special tokens.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_tokens) else None
