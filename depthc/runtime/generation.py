"""The decoding loop."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Callable, Iterator, Sequence

import numpy as np

from depthc.errors import InputError
from depthc.runtime.engine import LanguageEngine
from depthc.runtime.manifest import Manifest
from depthc.runtime.options import Options
from depthc.runtime.plan import follow_tokens
from depthc.runtime.sampling import Sampler
from depthc.runtime.signature import KEEP_INPUT, PROMPT_ROUTE_INPUT, ROUTE_OUTPUT

Detokenize = Callable[[int], str]  # From a row's next token to the text that it adds.


@dataclass
class Continuation:
    """One row's, so far."""

    prompt: Sequence[int]
    tokens: list[int] = field(default_factory=list)
    routes: list[np.ndarray] = field(default_factory=list)  # Of the step that gave each token.
    text: str = ""
    stop: str | None = None  # Why it ended: "eos", "stop_string" or "length".

    def work(self, manifest: Manifest) -> tuple[list[list[int]], list[int]]:
        """The blocks and the FLOPs of the step that gave each token."""
        route = np.array(self.routes) if self.routes else None
        return follow_tokens(manifest.plan, route, len(self.prompt), len(self.tokens))


def left_padded(rows: Sequence[Sequence[int]], room: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Token ids and their mask, with `room` blank columns on the right."""
    width = max(map(len, rows))
    ids, mask = np.zeros((2, len(rows), width + room), np.int64)
    for index, row in enumerate(rows):
        real = index, slice(width - len(row), width)
        ids[real], mask[real] = row, 1
    return ids, mask


def exactly(count: int) -> Options:
    """That many greedy tokens, whatever they are."""
    return Options(max_new_tokens=count)


class Decoding:
    """Iterating takes one step at a time, and gives the step's logits. `rows` holds the results."""

    def __init__(
        self,
        engine: LanguageEngine,
        prompts: Sequence[Sequence[int]],
        options: Options,
        routes_by_prompt: bool,
        readers: Sequence[Detokenize] = (),
    ) -> None:
        self.engine, self.options, self.readers = engine, options, readers
        self.width = max(map(len, prompts))
        self.least, self.most = options.new_tokens(self.width)
        self.routes_by_prompt = routes_by_prompt
        self.rows = [Continuation(prompt) for prompt in prompts]

    def __iter__(self) -> Iterator[np.ndarray]:
        options, prompts = self.options, [row.prompt for row in self.rows]
        ids, mask = left_padded(prompts, self.most)
        cached = options.use_cache
        engine = self.engine.with_cache(*ids.shape) if cached else self.engine
        samplers = Sampler.for_rows(options, prompts)
        feed, start = {KEEP_INPUT: np.array(1, np.int64)}, 0
        for step, end in enumerate(range(self.width, self.width + self.most)):
            feed["input_ids"] = np.ascontiguousarray(ids[:, start:end])
            feed["attention_mask"] = np.ascontiguousarray(mask[:, :end])
            outputs = engine.run(feed)
            logits, route = outputs["logits"][:, -1], outputs.get(ROUTE_OUTPUT)
            if step == 0 and self.routes_by_prompt:
                feed[PROMPT_ROUTE_INPUT] = np.ascontiguousarray(outputs[ROUTE_OUTPUT][:, -1])
            banned = options.suppress_tokens
            if step < self.least:
                banned = banned + [eos for eos in options.eos_token_id if eos < logits.shape[1]]
            for index, row in enumerate(self.rows):
                if row.stop is None:
                    ids[index, end] = token = samplers[index].pick(logits[index], banned)
                    row.routes += [] if route is None else [route[index, -1].copy()]
                    self._append(index, token)
                    mask[index, end] = row.stop is None  # A row that has ended runs no block.
            yield logits
            if not mask[:, end].any():
                return
            start = end if cached else 0

    def finish(self) -> list[Continuation]:
        for _ in self:
            pass
        return self.rows

    def _append(self, index: int, token: int) -> None:
        row, known = self.rows[index], len(self.rows[index].text)
        row.tokens.append(token)
        if token in self.options.eos_token_id:
            row.stop = "eos"
            return
        row.text += self.readers[index](token) if self.readers else ""
        starts = [row.text.find(s, max(0, known - len(s))) for s in self.options.stop_strings]
        if found := [start for start in starts if start >= 0]:
            row.text, row.stop = row.text[: min(found)], "stop_string"
        elif len(row.tokens) == self.most:
            row.stop = "length"


def check_fits(
    manifest: Manifest, prompts: Sequence[Sequence[int]], new: int, options: Options
) -> None:
    assert manifest.language is not None
    context, vocabulary = manifest.signature.max_length, manifest.language.vocabulary
    for index, prompt in enumerate(prompts):
        if not len(prompt):
            raise InputError(f"The prompt in row {index} is empty; give at least one token.")
        if context is not None and len(prompt) + new > context:
            raise InputError(
                f"The prompt in row {index} has {len(prompt):,} tokens, and with {new:,} new ones "
                f"it would pass the model's context limit of {context:,}. Shorten it, or lower "
                "max_new_tokens."
            )
    named = {"The prompt": [token for prompt in prompts for token in prompt]}
    named["suppress_tokens"] = options.suppress_tokens
    for name, tokens in named.items():
        for token in (token for token in tokens if not 0 <= token < vocabulary):
            raise InputError(
                f"{name} has the token {token}; the model's are 0 to {vocabulary - 1}."
            )
