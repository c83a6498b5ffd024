"""The scoreboard's ViT on corrupted images, beside the dense model.

    python benchmarks/corruptions.py DATA_DIR

Run the scoreboard's `fit` step for images first. The gradient step attacks the dense model.
"""

from __future__ import annotations

import argparse
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cases import CASES
from PIL import Image, ImageEnhance, ImageFilter
from scoreboard import Entry

from depthc.evaluation.promise import Reference
from depthc.evaluation.running import READINGS, run_rows, work_done
from depthc.evaluation.scoring import scoring_of, truth_of
from depthc.sources import SourceModel

NOISE, BLUR, JPEG_QUALITY, CONTRAST, GRADIENT_STEP = 46, 3, 10, 0.1, 2  # Noise and step: of 255.


def noisy(image: Image.Image, label: int) -> np.ndarray:
    noise = np.random.default_rng(label).normal(0, NOISE, np.shape(image))
    return (np.asarray(image) + noise).clip(0, 255).astype(np.uint8)


def compressed(image: Image.Image, _: int) -> bytes:
    image.save(file := io.BytesIO(), "JPEG", quality=JPEG_QUALITY)
    return file.getvalue()


def attacker(encoder: Any) -> Callable[[Image.Image, int], np.ndarray]:
    model = SourceModel.of(CASES["images"].model).module.requires_grad_(False)

    def attacked(image: Image.Image, label: int) -> np.ndarray:
        pixels = torch.tensor(
            encoder.feed(encoder.encode([image]))["pixel_values"]
        ).requires_grad_()
        model(pixels, labels=torch.tensor([label])).loss.backward()
        step = GRADIENT_STEP * pixels.grad[0].sign().permute(1, 2, 0).numpy()
        return (np.asarray(image) + step).clip(0, 255).astype(np.uint8)

    return attacked


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, metavar="DATA_DIR")
    parser.add_argument("--images", type=int, default=60)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    entry = Entry("images", args.data, args.threads)
    examples, task, encoder = (
        entry.examples[: args.images],
        entry.task,
        entry.models["dense"].encoder,
    )
    images = [Image.fromarray(row.array) for row in encoder.encode([e.input for e in examples])]
    corruptions = {
        "none": lambda image, _: image,
        "noise": noisy,
        "blur": lambda image, _: image.filter(ImageFilter.GaussianBlur(BLUR)),
        "JPEG": compressed,
        "contrast": lambda image, _: ImageEnhance.Contrast(image).enhance(CONTRAST),
        "gradient sign": attacker(encoder),
    }
    print(
        "| corruption | dense | compiled | lost (95%) | agreement | FLOPs gain |\n"
        + "|---" * 6
        + "|"
    )
    for name, corrupt in corruptions.items():
        rows = encoder.encode(list(map(corrupt, images, (example.label for example in examples))))
        answers, flops = {}, {}
        for side, model in entry.models.items():
            found = run_rows(model.engine, encoder, rows, name, task)
            answers[side] = scoring_of(task).answers(rows, found[READINGS])
            flops[side] = work_done(model.manifest.plan, found, rows)[1].sum()
        reference = Reference(task, answers["dense"], truth_of(task, examples))
        q = reference.measure(answers["compiled"]) | reference.intervals(answers["compiled"])
        low, high = 100 * np.array(q["drop_interval"])
        print(
            f"| {name} | {100 * q['original_score']:.0f} | {100 * q['score']:.0f} "
            f"| {100 * q['drop']:.0f} ({low:.1f} to {high:.1f}) | {100 * q['agreement']:.0f} "
            f"| {flops['dense'] / flops['compiled']:.2f}x |",
            flush=True,
        )


if __name__ == "__main__":
    main()
