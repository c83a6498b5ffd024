"""What leaving out a block costs a language model."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from depthc.compiler.state import State
from depthc.fitting.observe import on_fitting_device
from depthc.fitting.subject import Subject
from depthc.passes.cache_attention import CacheAttention
from depthc.progress import track
from depthc.runtime.text import Tokens

_TOKENS = 128  # Of each row that is read.
_ROWS = 4


@torch.no_grad()
def block_damage(subject: Subject, rows: Sequence[Tokens]) -> np.ndarray:
    """For each block, how far the next token's distribution moves without it, in nats."""
    drawn = [rows[index] for index in np.random.default_rng(0).permutation(len(rows))[:_ROWS]]
    feed = subject.encoder.feed([Tokens(r.ids[:_TOKENS], r.type_ids[:_TOKENS]) for r in drawn])
    with on_fitting_device(CacheAttention()(subject.captured)) as program:
        body = program.body
        device = program.embed.piece.device
        start = program.embed({name: torch.tensor(a, device=device) for name, a in feed.items()})
        states = list(itertools.accumulate(body, lambda state, op: op(state), initial=start))

        def answer(state: State, first: int) -> Tensor:
            for op in body[first:]:
                state = op(state)
            return state.call(program.head.piece)[0].log_softmax(-1)

        whole = answer(states[-1], len(body))
        answers = (answer(states[b], b + 1) for b in track(range(len(body)), "Ranking the blocks"))
        moves = [
            functional.kl_div(a, whole, reduction="batchmean", log_target=True) for a in answers
        ]
    return torch.stack(moves).cpu().numpy()
