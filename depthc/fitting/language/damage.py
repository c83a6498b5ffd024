"""Which blocks a language model misses least."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from depthc.compiler.state import State
from depthc.evaluation.running import sample_rows
from depthc.fitting.observe import on_fitting_device
from depthc.fitting.subject import Subject
from depthc.progress import track
from depthc.runtime.text import Tokens

_TOKENS = 128  # Of each row that is read.
_ROWS = 4


@torch.no_grad()
def least_needed(subject: Subject, rows: Sequence[Tokens], count: int) -> list[int]:
    """Each in turn moves the next token's distribution least, once those before it are gone."""
    drawn = [Tokens(r.ids[:_TOKENS], r.type_ids[:_TOKENS]) for r in sample_rows(rows, _ROWS)]
    with on_fitting_device(subject.plain) as program:
        body, start = program.body, program.embed(program.tensors(subject.encoder.feed(drawn)))

        @functools.lru_cache(2 * len(body))
        def after(path: tuple[int, ...]) -> State:
            return body[path[-1]](after(path[:-1])) if path else start

        def answer(gone: Sequence[int]) -> Tensor:
            state = after(tuple(block for block in range(len(body)) if block not in gone))
            return state.call(program.head.piece)[0].log_softmax(-1)

        whole = answer([])

        def damage(gone: Sequence[int]) -> float:
            moved = functional.kl_div(answer(gone), whole, reduction="batchmean", log_target=True)
            return float(moved)

        order: list[int] = []
        so_far, added = 0.0, dict.fromkeys(range(len(body)), -torch.inf)
        for _ in track(range(min(count, len(body))), "Ranking the blocks"):
            # A block's damage changes little from turn to turn, so only the leader's is renewed.
            renewed: set[int] = set()
            while (block := min(added, key=added.__getitem__)) not in renewed:
                added[block] = damage([*order, block]) - so_far
                renewed.add(block)
            so_far += added.pop(block)
            order.append(block)
    return order
