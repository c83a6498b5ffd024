"""A compiled causal language model."""

from __future__ import annotations

import sys
from dataclasses import dataclass, replace
from typing import Any, Iterator, Mapping, Sequence, Union

import numpy as np

from depthc.errors import InputError
from depthc.runtime.chat import Chat, render_chat
from depthc.runtime.engine import LanguageEngine
from depthc.runtime.generation import Decoding, check_fits
from depthc.runtime.manifest import Language
from depthc.runtime.model import CompiledModel, Output, Trace, converter
from depthc.runtime.options import Options
from depthc.runtime.plan import follow_tokens
from depthc.runtime.signature import KEEP_INPUT, ROUTE_OUTPUT, as_array
from depthc.runtime.text import Tokens

Prompt = Union[str, Chat]


@dataclass(frozen=True)
class TokenTrace(Trace):
    """`paths` are those of each row's last token, and `flops` are summed over its tokens."""

    token_paths: list[list[list[int]]]


class LanguageModel(CompiledModel):
    engine: LanguageEngine

    def generate(
        self,
        input_ids: Any = None,
        attention_mask: Any = None,
        *,
        streamer: Any = None,
        generation_config: Any = None,
        return_dict_in_generate: bool = False,
        output_logits: bool = False,
        path: Any = None,
        **options: Any,
    ) -> Any:
        """As in transformers: numpy or torch in, and the prompt with its continuation out."""
        input_ids = options.pop("inputs", input_ids)
        options.pop("tokenizer", None)  # transformers needs it for stop_strings; we have our own.
        convert = converter([input_ids])
        chosen = self.options(options, generation_config)
        if chosen.do_sample and chosen.seed is None and convert is not np.asarray:
            # So that torch.manual_seed repeats a sample, as it does in transformers.
            chosen = replace(chosen, seed=int(sys.modules["torch"].randint(2**31, ())))
        if output_logits and not return_dict_in_generate:
            raise InputError("output_logits has no effect unless return_dict_in_generate=True.")
        ids, prompts = self._unpadded(input_ids, attention_mask, chosen)
        decoding = self.decoding(prompts, chosen, bool(chosen.stop_strings), path)
        pad = next(n for n in (chosen.pad_token_id, *chosen.eos_token_id, 0) if n is not None)
        columns, logits = [], []
        if streamer is not None:
            streamer.put(convert(ids))
        for step, found in enumerate(decoding):
            columns.append(np.array([(row.tokens[step:] or [pad])[0] for row in decoding.rows]))
            logits += [convert(found.copy())] if output_logits else []
            if streamer is not None:
                streamer.put(convert(columns[-1]))
        if streamer is not None:
            streamer.end()
        sequences = convert(np.column_stack([ids, *columns]))
        if not return_dict_in_generate:
            return sequences
        paths, flops = map(list, zip(*(row.work(self.manifest) for row in decoding.rows)))
        return Output(sequences=sequences, paths=paths, flops=flops, logits=tuple(logits) or None)

    def predict(
        self, inputs: Sequence[Any], batch_size: int = 32, *, path: Any = None, **options: Any
    ) -> list[dict[str, Any]]:
        """For each text or chat: "text" and "stop", and the "tokens" with "paths" and "flops"."""
        rows = [self.encode(prompt) for prompt in ([inputs] if isinstance(inputs, str) else inputs)]
        chosen = self.options(options)
        answers: dict[int, dict[str, Any]] = {}
        self._on(path, per_row=False)
        for batch in self.encoder.batches(rows, batch_size):
            decoding = self.decoding([rows[index].ids for index in batch], chosen, True, path)
            for index, row in zip(batch, decoding.finish()):
                answers[index] = {"text": row.text, "tokens": row.tokens, "stop": row.stop}
                answers[index]["paths"], answers[index]["flops"] = row.work(self.manifest)
        return [answers[index] for index in range(len(rows))]

    def stream(self, prompt: Prompt, *, path: Any = None, **options: Any) -> Iterator[str]:
        """The continuation's text, piece by piece. Bad input is refused before the first piece."""
        chosen = self.options(options)
        return _pieces(self.decoding([self.encode(prompt).ids], chosen, True, path))

    def encode(self, prompt: Prompt) -> Tokens:
        """A prompt is never cut, because its end would be another question."""
        is_text = isinstance(prompt, str)
        if isinstance(prompt, str):
            text = prompt
        elif isinstance(prompt, list):
            text = render_chat(self.language, prompt)
        else:
            raise InputError(f"A prompt is a text or a list of messages; found {prompt!r:.60}.")
        if not text:
            raise InputError("The prompt is empty; give some text.")
        (row,) = self.encoder.encode([text], special_tokens=is_text)
        if row.truncated:
            raise InputError(
                f"The prompt {text[:40]!r}... is past the model's context limit of "
                f"{self.encoder.settings.max_length:,} tokens. Shorten it."
            )
        return row

    @property
    def language(self) -> Language:
        assert self.manifest.language is not None
        return self.manifest.language

    def _feed(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        inputs = dict(inputs)
        kept = inputs.pop(KEEP_INPUT, 0)
        if not isinstance(kept, int) or kept < 0:
            raise InputError(f"{KEEP_INPUT} must be a whole number, from 0; found {kept!r}.")
        feed = super()._feed(inputs)
        if not feed["attention_mask"].any():
            raise InputError("The input is empty: its attention_mask is 0 everywhere.")
        return {**feed, KEEP_INPUT: np.array(kept, np.int64)}

    def _trace(self, feed: Mapping[str, Any], results: Mapping[str, Any], outputs: Output) -> Trace:
        by_row, totals, route = [], [], results.get(ROUTE_OUTPUT)
        head = self.manifest.plan[-1].cost.fixed
        for index, real in enumerate(feed["attention_mask"] != 0):
            own = None if route is None else route[index, real]
            paths, flops = follow_tokens(self.manifest.plan, own, 1, real.sum())
            by_row.append(paths)
            totals.append(sum(flops) + head * (results["logits"].shape[1] - len(paths)))
        last, depths = [(paths or [[]])[-1] for paths in by_row], [[*map(len, p)] for p in by_row]
        return TokenTrace(last, totals, outputs, depths, by_row)

    def options(self, given: Mapping[str, Any], config: Any = None) -> Options:
        own = {} if config is None else config.to_diff_dict()
        return Options.of(given, {**self.language.defaults, **own})

    def _unpadded(
        self, ids: Any, mask: Any, options: Options
    ) -> tuple[np.ndarray, list[list[int]]]:
        if ids is None:
            raise InputError("generate needs input_ids. For texts or chats, use predict or stream.")
        ids_spec, mask_spec = self.manifest.signature.inputs
        ids = as_array(ids_spec, ids)
        if mask is None:  # As transformers infers it.
            is_padding = options.pad_token_id not in (None, *options.eos_token_id)
            mask = ids != options.pad_token_id if is_padding else np.ones_like(ids)
        mask = as_array(mask_spec, mask)
        if ids.ndim != 2 or mask.shape != ids.shape or not len(ids):
            raise InputError(
                f"input_ids has shape {list(ids.shape)} and attention_mask {list(mask.shape)}; "
                "expected [batch, length] for both."
            )
        return ids, [row[real != 0].tolist() for row, real in zip(ids, mask)]

    def decoding(
        self,
        prompts: Sequence[Sequence[int]],
        options: Options,
        with_text: bool = False,
        path: Any = None,
    ) -> Decoding:
        new = options.new_tokens(max(map(len, prompts)))[1]
        check_fits(self.manifest, prompts, new, options)
        readers = [self.encoder.reader(prompt) for prompt in prompts] if with_text else []
        return Decoding(self._on(path), prompts, options, self.language.routes_by_prompt, readers)


def _pieces(decoding: Decoding) -> Iterator[str]:
    """The end of the text is held back for as long as it could be the start of a stop string."""
    (row,), given = decoding.rows, 0
    held = max(map(len, decoding.options.stop_strings), default=1) - 1
    for _ in decoding:
        safe = len(row.text) - held * (row.stop is None)
        if safe > given:
            yield row.text[given:safe]
            given = safe
