"""How likely a model finds given continuations of given prompts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from depthc.errors import InputError
from depthc.progress import track
from depthc.runtime.engine import LanguageEngine
from depthc.runtime.generation import left_padded
from depthc.runtime.plan import Step, follow_tokens
from depthc.runtime.signature import KEEP_INPUT, PROMPT_ROUTE_INPUT, ROUTE_OUTPUT
from depthc.runtime.text import TextEncoder

Ids = Sequence[int]
Request = tuple[Ids, Ids]  # A prompt and a continuation.

_BATCH_POSITIONS = 1024  # The logits of this many take 200 MB for a small vocabulary.


@dataclass(frozen=True)
class Scored:
    """One entry for each token of a continuation."""

    tokens: np.ndarray
    log_probabilities: np.ndarray
    picks: np.ndarray  # What greedy decoding would have put there.
    blocks: np.ndarray
    flops: np.ndarray
    route: np.ndarray  # [tokens, controls]


@dataclass(frozen=True)
class Scorer:
    """Scores as generation would run: the prompt first, once, and then each continuation.

    So a gate that decides from the prompt never sees the tokens that are scored.
    """

    engine: LanguageEngine
    plan: Sequence[Step]
    routes_by_prompt: bool
    context: int | None

    def __call__(self, requests: Sequence[Request], description: str = "Scoring") -> list[Scored]:
        by_prompt: dict[Ids, list[int]] = {}
        for index, (prompt, continuation) in enumerate(requests):
            check_request((prompt, continuation), self.context)
            by_prompt.setdefault(tuple(prompt), []).append(index)
        found: dict[int, Scored] = {}
        for batch in track(list(_batches(requests, list(by_prompt.values()))), description):
            found.update(self._score(requests, batch))
        return [found[index] for index in range(len(requests))]

    def _score(
        self, requests: Sequence[Request], groups: list[list[int]]
    ) -> Iterator[tuple[int, Scored]]:
        ids, mask = left_padded([requests[group[0]][0] for group in groups])
        room = max(len(requests[index][1]) for group in groups for index in group)
        engine = self.engine.with_cache(len(ids), ids.shape[1] + room)
        first = engine.run({"input_ids": ids, "attention_mask": mask, KEEP_INPUT: np.array(1)})
        feed = {KEEP_INPUT: np.array(0)}
        if self.routes_by_prompt:
            feed[PROMPT_ROUTE_INPUT] = np.ascontiguousarray(first[ROUTE_OUTPUT][:, -1])
        for turn in range(max(map(len, groups))):
            # A token's place in the cache comes from the mask, so each turn overwrites the last.
            rows = [requests[g[turn]][1][:-1] if turn < len(g) else [] for g in groups]
            calls = [{name: output[:, -1:] for name, output in first.items()}]
            if any(map(len, rows)):
                more, real = left_padded(rows)
                feed |= {"input_ids": more, "attention_mask": np.hstack([mask, real])}
                calls.append(engine.run(feed))
            for row, group in enumerate(groups):
                if turn < len(group):
                    yield group[turn], self._scored(requests[group[turn]], calls, row)

    def _scored(self, request: Request, calls: list[dict[str, np.ndarray]], row: int) -> Scored:
        prompt, tokens = request[0], np.array(request[1])

        def joined(name: str) -> np.ndarray:
            first, *later = (outputs[name][row] for outputs in calls)
            return np.concatenate([first, *(a[len(a) + 1 - len(tokens) :] for a in later)])

        logits = torch.from_numpy(joined("logits"))
        chances = logits[torch.arange(len(tokens)), torch.from_numpy(tokens)] - logits.logsumexp(-1)
        route = joined(ROUTE_OUTPUT) if ROUTE_OUTPUT in calls[0] else np.zeros((len(tokens), 0))
        paths, flops = follow_tokens(self.plan, route, len(prompt), len(tokens))
        blocks, picks = np.array(list(map(len, paths))), logits.numpy().argmax(-1)
        return Scored(tokens, chances.double().numpy(), picks, blocks, np.array(flops), route)


def check_request(request: Request, context: int | None) -> None:
    length = sum(map(len, request))
    if not all(map(len, request)):
        raise InputError("A prompt, or a continuation to score, is empty.")
    if context is not None and length - 1 > context:
        raise InputError(
            f"A prompt and its continuation have {length:,} tokens, past the model's context "
            f"limit of {context:,}."
        )


def encode_pair(encoder: TextEncoder, prompt: str, continuation: str) -> Request:
    """The two are tokenized as one text, in which a space belongs to the word after it."""
    alone, whole = (encoder.whole(text) for text in (prompt.rstrip(), prompt + continuation))
    return alone, whole[len(alone) :]


def _batches(requests: Sequence[Request], groups: list[list[int]]) -> Iterator[list[list[int]]]:
    def length(group: list[int]) -> int:
        return max(sum(map(len, requests[index])) for index in group)

    batch: list[list[int]] = []
    for group in sorted(groups, key=length):
        if batch and (len(batch) + 1) * length(group) > _BATCH_POSITIONS:
            yield batch
            batch = []
        batch.append(group)
    yield from [batch] if batch else []
