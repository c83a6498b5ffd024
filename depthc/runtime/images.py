"""From image files to a model's inputs, with Pillow alone, as its own processor would."""

from __future__ import annotations

import hashlib
import io
import os
from dataclasses import dataclass
from typing import Any, Sequence

import numpy as np

from depthc.errors import InputError, summary_of
from depthc.runtime.manifest import ImageSettings
from depthc.runtime.rows import Encoder, Row
from depthc.runtime.signature import Signature

IMAGE_INPUTS = ("pixel_values", "pixel_mask")
MAX_PIXELS = 100_000_000
# Not every format that Pillow knows: for some it would start another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM")
SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")


@dataclass(frozen=True, eq=False)
class Pixels(Row):
    """One image, resized. It stays in bytes until it is fed, which takes a quarter of the room."""

    array: np.ndarray  # [height, width, 3]
    size: tuple[int, int]  # The original's width and height, once it is upright.
    tokens: int

    @property
    def length(self) -> int:
        return self.tokens

    @property
    def key(self) -> str:
        return hashlib.sha256(self.array.tobytes()).hexdigest()

    def __repr__(self) -> str:  # A checkpoint is named after the rows of its run.
        return f"Pixels({self.key})"


class ImageEncoder(Encoder):
    def __init__(self, settings: ImageSettings, signature: Signature) -> None:
        self.settings, self.signature = settings, signature
        levels = (np.arange(256)[None] * settings.rescale).astype(np.float32)
        mean, std = (np.array(x, np.float32)[:, None] for x in (settings.mean, settings.std))
        self._levels = (levels - mean) / std  # [channels, 256]

    def encode(self, inputs: Sequence[Any]) -> list[Pixels]:
        """Each is a path, a file's bytes, a PIL image, or an array of bytes."""
        return [self._resized(_in_colour(open_image(given))) for given in inputs]

    def feed(self, rows: Sequence[Pixels]) -> dict[str, np.ndarray]:
        pixels = np.empty((len(rows), 3, *rows[0].array.shape[:2]), np.float32)
        for planes, row in zip(pixels, rows):
            for channel, plane in enumerate(planes[::-1] if self.settings.blue_first else planes):
                self._levels[channel].take(row.array[:, :, channel], out=plane, mode="clip")
        return self.signature.prepare({"pixel_values": pixels})

    def shape(self, row: Pixels) -> tuple[int, ...]:
        return row.array.shape

    def _resized(self, image: Any) -> Pixels:
        settings, size = self.settings, image.size
        wanted = settings.size or _keeping_shape(size, settings.shortest, settings.longest)
        if not 0 < wanted[0] * wanted[1] <= MAX_PIXELS:
            raise InputError(f"An image of {size[0]} by {size[1]} pixels is too thin to resize.")
        image = image.resize(tuple(wanted), settings.resample)
        if settings.crop:
            left, top = ((whole - part) // 2 for whole, part in zip(image.size, settings.crop))
            image = image.crop((left, top, left + settings.crop[0], top + settings.crop[1]))
        return Pixels(np.asarray(image), size, settings.tokens)


def open_image(given: Any) -> Any:
    """Upright, as its EXIF data says."""
    from PIL import Image, ImageOps  # A board that is given tensors can do without it.

    is_path = isinstance(given, (str, os.PathLike))
    name = f"the image {given}" if is_path else f"the image in a {type(given).__name__}"
    try:
        if is_path or isinstance(given, bytes):
            with Image.open(given if is_path else io.BytesIO(given), formats=_FORMATS) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
                return ImageOps.exif_transpose(image)
        return ImageOps.exif_transpose(
            given if isinstance(given, Image.Image) else Image.fromarray(given)
        )
    except Exception as error:
        raise InputError(f"Cannot read {name} ({summary_of(error)}).") from error


def _in_colour(image: Any) -> Any:
    if image.mode.startswith("I;16"):  # Pillow would clip these to 255, not scale them.
        image = image.convert("I").point(lambda level: level / 256)
    return image.convert("RGB")


def _keeping_shape(size: tuple[int, int], shortest: int, longest: int | None) -> list[int]:
    """Rounded as transformers does."""
    short, long = sorted(size)
    exact = longest * short / long if longest and long / short * shortest > longest else shortest
    sides = [short, long] if short == round(exact) else [round(exact), int(exact * long / short)]
    return sides if size[0] < size[1] else sides[::-1]
