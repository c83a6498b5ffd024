"""Loads a checkpoint whose backbone is timm's ResNet, as DETR's is, where timm is not installed."""

from __future__ import annotations

import importlib.util
from typing import Any

import transformers

_DEPTHS = {"resnet50": [3, 4, 6, 3], "resnet101": [3, 4, 23, 3]}
_OLD, _NEW = r"backbone\.conv_encoder\.model\.", "backbone.conv_encoder.model."
_KINDS = {"conv": "convolution", "bn": "normalization"}


def without_timm(config: Any) -> dict[str, Any]:
    """Puts transformers' equal ResNet in the config, and gives the options that load into it."""
    backbone = getattr(config, "backbone_config", None)
    depths = _DEPTHS.get(getattr(backbone, "backbone", ""))
    if backbone is None or not depths or backbone.output_stride or importlib.util.find_spec("timm"):
        return {}
    config.backbone_config = transformers.ResNetConfig(
        depths=depths, out_indices=list(backbone.out_indices)
    )
    names = {}
    for place, (old, new) in enumerate(_KINDS.items()):
        names[rf"{_OLD}{old}1\."] = f"{_NEW}embedder.embedder.{new}."
        for stage in range(len(depths)):
            block, into = (
                rf"{_OLD}layer{stage + 1}\.(\d+)\.",
                rf"{_NEW}encoder.stages.{stage}.layers.\1.",
            )
            names[rf"{block}downsample\.{place}\."] = f"{into}shortcut.{new}."
            names |= {rf"{block}{old}{n + 1}\.": f"{into}layer.{n}.{new}." for n in range(3)}
    return {"config": config, "key_mapping": names}
