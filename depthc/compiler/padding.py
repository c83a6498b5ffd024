"""Finds which input marks padding, and whether the model really ignores it, by trying."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from depthc.compiler.graphs import dims, placeholders
from depthc.compiler.program import Program
from depthc.runtime.signature import Padding


def find_padding(program: Program, pad_id: int | None) -> Padding | None:
    """Try each input that has "mask" in its name and one entry a token, both ways round."""
    embedding = program.embed.piece
    stream = dims(embedding.stream)
    pairs = zip(program.signature.inputs, placeholders(embedding.graph), strict=True)
    masks = [spec.name for spec, node in pairs if "mask" in spec.name and dims(node) == stream[:2]]
    if len(stream) != 3:
        return None
    for name in masks:
        for marker in (0, 1):
            if _ignores(program, Padding(name, marker, ignored=True), pad_id):
                return Padding(name, marker, ignored=True)
    return Padding("attention_mask", 0, ignored=False) if "attention_mask" in masks else None


def with_padded_row(
    inputs: Mapping[str, Tensor], padding: Padding, pad_id: int | None
) -> dict[str, Tensor]:
    """The inputs with no padding but the second half of the first row."""
    mask = torch.full_like(inputs[padding.input], 1 - padding.value)
    mask[0, (length := (mask.shape[1] + 1) // 2) :] = padding.value
    if pad_id is None or "input_ids" not in inputs:
        return {**inputs, padding.input: mask}
    ids = inputs["input_ids"].clone()
    ids[0, length - 1], ids[0, length:] = int(ids[0, -1]), pad_id
    return {**inputs, padding.input: mask, "input_ids": ids}


def scramble(hidden: Tensor, real: Tensor) -> Tensor:
    """The stream with loud noise in place of its padding."""
    if hidden.shape[:-1] != real.shape:  # A later stack's, with tokens of its own.
        return hidden
    noise = torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0))
    return torch.where(real[..., None], hidden, 10 * noise)


@torch.no_grad()
def _ignores(program: Program, padding: Padding, pad_id: int | None) -> bool:
    inputs = with_padded_row(program.origin.example, padding, pad_id)
    real = inputs[padding.input] != padding.value
    plain = noisy = program.embed(inputs)
    for op in [*program.body, program.head]:
        plain, noisy = op(plain), op(replace(noisy, hidden=scramble(noisy.hidden, real)))
    # The stream is compared too, because a head may hide a weak dependence.
    kept = real if plain.hidden.shape[:-1] == real.shape else slice(None)
    pairs = [(plain.hidden[kept], noisy.hidden[kept])]
    for name, a, b in zip(program.signature.outputs, plain.answers, noisy.answers, strict=True):
        pairs.append((a[real], b[real]) if name in program.signature.per_token_outputs else (a, b))
    return all(torch.allclose(a, b, rtol=1e-5, atol=1e-6) for a, b in pairs)
