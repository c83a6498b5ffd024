"""Which blocks a language model misses least."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from depthc.compiler.state import State
from depthc.fitting.observe import on_fitting_device
from depthc.fitting.subject import Subject
from depthc.progress import track
from depthc.runtime.text import Tokens

_ROWS, _TOKENS = 8, 96


@torch.no_grad()
def least_needed_first(subject: Subject, rows: Sequence[Tokens]) -> list[int]:
    """By how far the next token's distribution moves when one block is left out.

    How much a block turns the stream says little here, where a few channels hold most of its size.
    """
    drawn = [rows[index] for index in np.random.default_rng(0).permutation(len(rows))[:_ROWS]]
    feed = subject.encoder.feed([Tokens(r.ids[:_TOKENS], r.type_ids[:_TOKENS]) for r in drawn])
    feed["position_ids"] = np.indices(feed["input_ids"].shape)[1]
    with on_fitting_device(subject.captured) as program:
        inputs = {k: torch.tensor(a, device=program.embed.piece.device) for k, a in feed.items()}
        real, body = inputs["attention_mask"] == 1, program.body

        def answer(state: State, start: int) -> torch.Tensor:
            for op in [*body[start:], program.head]:
                state = op(state)
            return state.answers[0][real].log_softmax(-1)

        states = list(
            itertools.accumulate(body, lambda s, op: op(s), initial=program.embed(inputs))
        )
        whole = answer(states[-1], len(body))
        moves = [
            float(
                functional.kl_div(answer(states[b], b + 1), whole, reduction="sum", log_target=True)
            )
            for b in track(range(len(body)), "Ranking the blocks")
        ]
    return np.argsort(moves, kind="stable").tolist()
