"""From texts to a model's inputs, with the `tokenizers` library alone."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Callable, Sequence, Tuple, Union

import numpy as np

from depthc.errors import InputError
from depthc.runtime.manifest import TextSettings
from depthc.runtime.rows import Encoder, Row
from depthc.runtime.signature import Signature

Text = Union[str, Tuple[str, str]]

TEXT_INPUTS = ("input_ids", "token_type_ids", "attention_mask")

MAX_CHARACTERS = 1_000_000  # A text is tokenized whole before it is cut.
# The tokens before a continuation settle whether it starts with a space.
_READER_CONTEXT = 8


@dataclass(frozen=True)
class Tokens(Row):
    """One tokenized row."""

    ids: list[int]
    type_ids: list[int]
    truncated: bool = False

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def length(self) -> int:
        return len(self.ids)

    @property
    def key(self) -> tuple[int, ...]:
        return tuple(self.ids)


class TextEncoder(Encoder):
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

    def encode(self, inputs: Sequence[Text], special_tokens: bool = True) -> list[Tokens]:
        encodings = self._encodings(self._tokenizer.encode_batch_fast, inputs, special_tokens)
        return [Tokens(e.ids, e.type_ids, bool(e.overflowing)) for e in encodings]

    def locate(self, texts: Sequence[Text], cut: bool = True) -> list[Any]:
        """Each row's `tokenizers.Encoding`, which knows where its tokens lie in the text."""
        return self._encodings((self._tokenizer if cut else self._uncut).encode_batch, texts, True)

    def names(self, row: Tokens) -> list[str]:
        return [self._tokenizer.id_to_token(token) or "" for token in row.ids]

    def _encodings(self, encode: Any, texts: Sequence[Text], special_tokens: bool) -> list[Any]:
        for text in texts:
            size = len(text) if isinstance(text, str) else 0
            size += sum(map(len, map(str, text))) if isinstance(text, (list, tuple)) else 0
            if size > MAX_CHARACTERS:
                raise InputError(f"A text has {size:,} characters; the most is {MAX_CHARACTERS:,}.")
        try:
            if template := self.settings.template:
                texts = [fill_template(template, text) for text in texts]
            encodings = encode(list(texts), add_special_tokens=special_tokens)
        except (TypeError, ValueError) as error:
            raise InputError("Each row must be a text, or a pair of texts.") from error
        for index, encoding in enumerate(encodings):
            if not len(encoding):
                raise InputError(f"The text {texts[index]!r} has no tokens.")
        return encodings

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

    def shape(self, row: Tokens) -> tuple[int, ...]:
        padding = self.signature.padding
        return () if padding is not None and padding.ignored else (row.length,)


def fill_template(template: str, text: Text) -> str:
    """In one pass, so that braces in the text stay text."""
    parts = [text] if isinstance(text, str) else list(text)
    if len(parts) != 1 + ("{text_pair}" in template):
        raise InputError(f"A row has {len(parts)} texts, and the prompt is {template!r}.")
    return re.sub(r"\{text(_pair)?\}", lambda found: parts[bool(found.group(1))], template)
