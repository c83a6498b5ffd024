"""From texts to a model's inputs, with the `tokenizers` library alone."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Sequence, Tuple, Union

import numpy as np
from tokenizers import Tokenizer

from depthc.errors import InputError
from depthc.runtime.manifest import TextSettings
from depthc.runtime.signature import Signature

Text = Union[str, Tuple[str, str]]

TEXT_INPUTS = ("input_ids", "token_type_ids", "attention_mask")

# Bounds a batch's memory when its rows are long.
_MAX_BATCH_POSITIONS = 4096


@dataclass(frozen=True)
class Tokens:
    """One tokenized row."""

    ids: list[int]
    type_ids: list[int]
    truncated: bool = False

    def __hash__(self) -> int:
        return hash(tuple(self.ids))


class TextEncoder:
    def __init__(self, tokenizer_json: str, settings: TextSettings, signature: Signature) -> None:
        self.tokenizer_json = tokenizer_json
        self.settings = settings
        self.signature = signature
        self._tokenizer = Tokenizer.from_str(tokenizer_json)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        if settings.max_length is not None:
            self._tokenizer.enable_truncation(settings.max_length, direction=settings.cut_side)

    def encode(self, texts: Sequence[Text]) -> list[Tokens]:
        try:
            encodings = self._tokenizer.encode_batch_fast(list(texts))
        except TypeError as error:
            raise InputError("Each row must be a text, or a pair of texts.") from error
        for index, encoding in enumerate(encodings):
            if not len(encoding):
                raise InputError(f"The text {texts[index]!r} has no tokens.")
        return [Tokens(e.ids, e.type_ids, bool(e.overflowing)) for e in encodings]

    def feed(self, rows: Sequence[Tokens]) -> dict[str, np.ndarray]:
        """One batch, padded on the right."""
        shape = len(rows), max(len(row.ids) for row in rows)
        arrays = {name: np.zeros(shape, np.int64) for name in TEXT_INPUTS}
        arrays["input_ids"][:] = self.settings.pad_id
        for index, row in enumerate(rows):
            real = index, slice(len(row.ids))
            arrays["input_ids"][real] = row.ids
            arrays["token_type_ids"][real] = row.type_ids
            arrays["attention_mask"][real] = 1
        return self.signature.prepare(
            {spec.name: arrays[spec.name] for spec in self.signature.inputs}
        )

    def batches(self, rows: Sequence[Tokens], batch_size: int = 32) -> list[list[int]]:
        """The rows' indices in batches of similar length.

        Where padding would change the model's answers, a batch has one length only.
        """
        may_pad = self.signature.padding is not None and self.signature.padding.ignored
        batches: list[list[int]] = []
        for index in sorted(range(len(rows)), key=lambda i: len(rows[i].ids)):
            length = len(rows[index].ids)
            room = min(batch_size, _MAX_BATCH_POSITIONS // length)
            last = batches[-1] if batches else []
            if 0 < len(last) < room and (may_pad or len(rows[last[0]].ids) == length):
                last.append(index)
            else:
                batches.append([index])
        return batches


def in_row_order(batches: Sequence[Sequence[int]], results: Sequence[Any]) -> np.ndarray:
    """Joins one array for each batch into one array in the order of the rows."""
    return np.concatenate(results)[np.argsort(np.concatenate(batches))]
