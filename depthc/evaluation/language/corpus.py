"""Running text, cut into windows, and what a model makes of them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from depthc.errors import DataError
from depthc.evaluation.data import Example
from depthc.evaluation.language.likelihood import Ids, Request, Scored
from depthc.runtime.text import TextEncoder

_PROMPT_SHARE = 8  # Where routes come from the prompt, it is one part in this many of a window.


def windows(examples: Sequence[Example], encoder: TextEncoder, size: int) -> list[list[int]]:
    """The texts are joined, one to a line. Each window starts with the last one's last token."""
    for example in examples:
        if not isinstance(example.input, str):
            raise DataError(
                f"{example.place} has two texts, and a language model reads one. Name its column "
                "with --text-column."
            )
    lines = [f"{example.input}".removesuffix("\n") + "\n" for example in examples]
    ids = encoder.whole("".join(line for line in lines if line.strip()), special_tokens=False)
    if len(ids) < 2:
        raise DataError("The data has no text to predict: it needs at least two tokens.")
    start = encoder.start_tokens
    size = max(2, min(size, encoder.settings.max_length or size) - len(start))
    return [start + ids[first : first + size] for first in range(0, len(ids) - 1, size - 1)]


def as_requests(rows: Sequence[Ids], encoder: TextEncoder, with_prompt: bool) -> list[Request]:
    """A prompt is not scored, because a gate that reads it has seen all of it."""
    least = 1 + len(encoder.start_tokens)
    cuts = [max(least, len(row) // _PROMPT_SHARE * with_prompt) for row in rows]
    return [(row[:cut], row[cut:]) for row, cut in zip(rows, cuts, strict=True)]


def joined(scored: Sequence[Scored], field: str) -> np.ndarray:
    return np.concatenate([getattr(one, field) for one in scored])


def perplexity(scored: Sequence[Scored]) -> float:
    return math.exp(-joined(scored, "log_probabilities").mean())
