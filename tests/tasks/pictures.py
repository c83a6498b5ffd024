"""Small images, and tiny models that take them through a processor."""

import functools
import json

import numpy as np
import transformers as hf
from PIL import Image

from tests import architectures, models

SQUARE = {"height": 16, "width": 16}


def picture(seed=0, size=(40, 30)):
    noise = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    return Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC)


def write(folder, count, fields=lambda number: {}):
    """Gives the index of the new images."""
    (folder / "images").mkdir(parents=True)
    rows = []
    for number in range(count):
        picture(number).save(folder / f"images/{number}.png")
        rows.append(json.dumps({"file": f"images/{number}.png", **fields(number)}))
    (folder / "labels.jsonl").write_text("\n".join(rows))
    return folder / "labels.jsonl"


@functools.cache
def parts(name):
    """A model and its processor."""
    if name == "vit":
        return models.model("vit"), hf.ViTImageProcessorPil(size=SQUARE)
    if name == "detr":
        processor = hf.DetrImageProcessorPil(size={"shortest_edge": 40, "longest_edge": 72})
    else:
        processor = hf.SegformerImageProcessorPil(
            size={"height": 32, "width": 32}, do_reduce_labels=True
        )
    return architectures.model(name), processor
