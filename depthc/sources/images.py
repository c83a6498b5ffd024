"""Reads an image processor's settings, and checks that they give its pixels."""

from __future__ import annotations

from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from depthc.errors import InputError
from depthc.runtime.images import IMAGE_INPUTS, ImageEncoder
from depthc.runtime.manifest import ImageSettings
from depthc.runtime.signature import Signature

_PROBE_SIZES = ((640, 480), (75, 211), (333, 333))
_WARPED_FROM = 384  # With a crop_pct, images of this size are not cropped.
# In levels of 255, on average. A processor that resizes with torchvision rounds in its own way.
_TOLERANCE = 0.5


def is_image_processor(processor: Any) -> bool:
    return hasattr(processor, "preprocess") and hasattr(processor, "do_resize")


def example_images(processor: Any) -> dict[str, Tensor]:
    made = processor([_probe(_PROBE_SIZES[0])] * 2, return_tensors="pt")
    return {name: made[name] for name in IMAGE_INPUTS if name in made}


def keeps_shapes(processor: Any) -> bool:
    return len({_pixels(processor, _probe(size)).shape for size in _PROBE_SIZES}) > 1


def image_encoder(processor: Any, signature: Signature, tokens: int) -> ImageEncoder | None:
    """None where the processor does something that the settings cannot say."""
    try:
        encoder = ImageEncoder(_settings(processor, tokens), signature)
        level = encoder.settings.rescale / min(encoder.settings.std)
        for image in map(_probe, _PROBE_SIZES):
            ours = encoder.feed(encoder.encode([image]))["pixel_values"]
            theirs = _pixels(processor, image)
            if ours.shape != theirs.shape or np.abs(ours - theirs).mean() > _TOLERANCE * level:
                return None
    except (InputError, TypeError, KeyError, AttributeError):
        return None
    return encoder


def _settings(processor: Any, tokens: int) -> ImageSettings:
    given = processor.to_dict()
    size, crop = given["size"], given["crop_size"] if given.get("do_center_crop") else None
    shortest = size.get("shortest_edge") or 0
    if share := shortest and given.get("crop_pct"):
        square = {"width": shortest, "height": shortest}
        size, crop = (square, None) if shortest >= _WARPED_FROM else (size, square)
        shortest = int(shortest / share)
    normalizes = given.get("do_normalize")
    return ImageSettings(
        size=[size["width"], size["height"]] if size.get("width") else None,
        shortest=shortest,
        longest=size.get("longest_edge"),
        resample=int(given["resample"]),
        crop=crop and [crop["width"], crop["height"]],
        rescale=given["rescale_factor"] if given.get("do_rescale") else 1.0,
        mean=np.broadcast_to(given["image_mean"] if normalizes else 0.0, 3).tolist(),
        std=np.broadcast_to(given["image_std"] if normalizes else 1.0, 3).tolist(),
        blue_first=bool(given.get("do_flip_channel_order")),
        tokens=tokens,
    )


def _probe(size: tuple[int, int]) -> Image.Image:
    """Coarse noise: a shift of one pixel changes it, and rounding hardly does."""
    noise = np.random.default_rng(0).integers(0, 256, (24, 24, 3), np.uint8)
    return Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC)


def _pixels(processor: Any, image: Image.Image) -> np.ndarray:
    return processor([image], return_tensors="pt")["pixel_values"].numpy()
