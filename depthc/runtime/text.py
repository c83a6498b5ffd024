"""From texts to a model's inputs, with the `tokenizers` library alone."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Callable, Sequence, Tuple, Union

import numpy as np

from depthc.errors import InputError
from depthc.runtime.manifest import TextSettings
from depthc.runtime.signature import Signature

Text = Union[str, Tuple[str, str]]

TEXT_INPUTS = ("input_ids", "token_type_ids", "attention_mask")

# Bounds a batch's memory when its rows are long.
_MAX_BATCH_POSITIONS = 4096
# The tokens before a continuation settle whether it starts with a space.
_READER_CONTEXT = 8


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
        from tokenizers import Tokenizer  # A board that is given tensors can do without it.

        self.tokenizer_json = tokenizer_json
        self.settings = settings
        self.signature = signature
        self._tokenizer = Tokenizer.from_str(tokenizer_json)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        if settings.max_length is not None:
            self._tokenizer.enable_truncation(settings.max_length, direction=settings.cut_side)

    def encode(self, texts: Sequence[Text], special_tokens: bool = True) -> list[Tokens]:
        try:
            if template := self.settings.template:
                texts = [fill_template(template, text) for text in texts]
            encodings = self._tokenizer.encode_batch_fast(
                list(texts), add_special_tokens=special_tokens
            )
        except TypeError as error:
            raise InputError("Each row must be a text, or a pair of texts.") from error
        for index, encoding in enumerate(encodings):
            if not len(encoding):
                raise InputError(f"The text {texts[index]!r} has no tokens.")
        return [Tokens(e.ids, e.type_ids, bool(e.overflowing)) for e in encodings]

    def whole(self, text: str, special_tokens: bool = True) -> list[int]:
        """The tokens of a text of any length."""
        return self._uncut.encode(text, add_special_tokens=special_tokens).ids

    @cached_property
    def start_tokens(self) -> list[int]:
        """What the tokenizer puts before every text."""
        encoding = self._uncut.encode("a")
        return encoding.ids[: [*encoding.special_tokens_mask, 0].index(0)]

    @cached_property
    def _uncut(self) -> Any:
        tokenizer = self._tokenizer.from_str(self._tokenizer.to_str())
        tokenizer.no_truncation()
        return tokenizer

    def reader(self, prompt: Sequence[int]) -> Callable[[int], str]:
        """Gives the text that each next token adds. A character may take several tokens."""
        from tokenizers.decoders import DecodeStream

        stream = DecodeStream(list(prompt[-_READER_CONTEXT:]), skip_special_tokens=True)
        return lambda token: stream.step(self._tokenizer, token) or ""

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


def fill_template(template: str, text: Text) -> str:
    """In one pass, so that braces in the text stay text."""
    parts = [text] if isinstance(text, str) else list(text)
    if len(parts) != 1 + ("{text_pair}" in template):
        raise InputError(f"A row has {len(parts)} texts, and the prompt is {template!r}.")
    return re.sub(r"\{text(_pair)?\}", lambda found: parts[bool(found.group(1))], template)


def in_row_order(batches: Sequence[Sequence[int]], results: Sequence[Any]) -> np.ndarray:
    """Joins one array for each batch into one array in the order of the rows."""
    return np.concatenate(results)[np.argsort(np.concatenate(batches))]
