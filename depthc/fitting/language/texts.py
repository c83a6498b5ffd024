"""Divides running text into windows that fit and windows that test."""

from __future__ import annotations

from collections.abc import Sequence

from depthc.errors import DataError
from depthc.evaluation.data import Example
from depthc.evaluation.language.corpus import windows
from depthc.fitting.split import Item, Split
from depthc.runtime.text import TextEncoder, Tokens

WINDOW = 256

_LEAST_FIT_WINDOWS = 4
_MOST_HELD_OUT = 64


def split_text(
    data: Sequence[Example],
    holdout: Sequence[Example] | None,
    encoder: TextEncoder,
    size: int,
    least_held_out: int = 1,
) -> Split:
    """The default holdout is the data's end, because neighbouring windows share their subject."""
    held = {example.input: example for example in holdout or ()}
    own = {example.input: example for example in data if example.input not in held}
    repeats = sum(bool(e.input) for e in [*data, *(holdout or ())]) - sum(map(bool, held | own))
    fit = _rows(list(own.values()), encoder, size)
    count = 0 if holdout else max(least_held_out, min(len(fit) // 10, _MOST_HELD_OUT))
    tested = _rows(list(held.values()), encoder, size) if holdout else fit[-count:]
    fit = fit[: max(0, len(fit) - count)]
    if len(fit) < _LEAST_FIT_WINDOWS or len(tested) < least_held_out:
        raise DataError(
            f"Too little text: it makes {len(fit)} windows of {size} tokens to fit on and "
            f"{len(tested)} to test on, and needs {_LEAST_FIT_WINDOWS} and {least_held_out}."
        )
    return Split(fit, tested, repeats)


def _rows(examples: Sequence[Example], encoder: TextEncoder, size: int) -> list[Item]:
    return [
        (Example("", None, f"window {index}"), Tokens(ids, [0] * len(ids)))
        for index, ids in enumerate(windows(examples, encoder, size))
    ]
