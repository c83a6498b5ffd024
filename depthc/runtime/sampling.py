"""Picks each row's next token from its logits."""

from __future__ import annotations

from collections import Counter
from typing import Sequence

import numpy as np

from depthc.runtime.options import Options


class Sampler:
    """One row's. Its random numbers come from the seed and its prompt, and not from its place."""

    def __init__(self, options: Options, prompt: Sequence[int], entropy: Sequence[int]) -> None:
        self.options = options
        self.seen = set(prompt)
        self.rng = np.random.default_rng([*entropy, *prompt]) if options.do_sample else None

    @classmethod
    def for_rows(cls, options: Options, prompts: Sequence[Sequence[int]]) -> list[Sampler]:
        """Equal prompts are told apart by their order, so that they give different samples."""
        draws = options.do_sample and options.seed is None
        seed = int(np.random.randint(2**31)) if draws else options.seed or 0
        repeats: Counter[tuple[int, ...]] = Counter()
        samplers = []
        for prompt in prompts:
            samplers.append(cls(options, prompt, (seed, repeats[tuple(prompt)])))
            repeats[tuple(prompt)] += 1
        return samplers

    def pick(self, logits: np.ndarray, banned: list[int]) -> int:
        options = self.options
        if banned or options.repetition_penalty != 1:
            logits = logits.copy()
            logits[banned] = -np.inf
        if (penalty := options.repetition_penalty) != 1:
            seen = list(self.seen)
            logits[seen] *= np.where(logits[seen] < 0, penalty, 1 / penalty)
        if self.rng is None:
            token = int(logits.argmax())
        else:
            tokens, chances = candidates(logits, options)
            token = int(self.rng.choice(tokens, p=chances))
        self.seen.add(token)
        return token


def candidates(logits: np.ndarray, options: Options) -> tuple[np.ndarray, np.ndarray]:
    """The tokens that may be drawn, and their probabilities."""
    tokens = np.arange(len(logits))
    if 0 < options.top_k < len(logits):
        tokens = np.flatnonzero(logits >= np.partition(logits, -options.top_k)[-options.top_k])
    scaled = logits[tokens].astype(np.float64) / options.temperature
    weights = np.exp(scaled - scaled.max())
    kept = weights >= options.min_p
    if options.top_p < 1:
        order = np.argsort(-weights)
        likelier = np.cumsum(weights[order]) - weights[order]
        kept[order[1:]] &= likelier[1:] < options.top_p * weights.sum()
    return tokens[kept], weights[kept] / weights[kept].sum()
