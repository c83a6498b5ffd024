"""Which blocks a model misses least."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from depthc.compiler.piece import MASK
from depthc.compiler.state import State
from depthc.evaluation.running import sample_rows
from depthc.fitting.observe import on_fitting_device
from depthc.fitting.products import fast_products
from depthc.fitting.subject import Subject, step_flops
from depthc.runtime.text import Tokens
from depthc.training.divergence import divergence

_WINDOWS, _WINDOW_TOKENS = 4, 128  # For a language model.
_FLOPS, _ROWS = 2e11, (2, 128)  # Of one run, for any other.


def least_needed(subject: Subject, rows: Sequence[Any]) -> Iterator[int]:
    """Each in turn moves the outputs least for its FLOPs, once those before it are gone."""
    damage = _Damage(subject, _sample(subject, rows))
    order, so_far, flops = list[int](), 0.0, subject.block_flops(rows)
    flops = flops.clip(min=np.median(flops) * subject.has_one_stream)  # The last may be narrowed.
    added = dict.fromkeys(range(subject.block_count), -np.inf)
    while added:
        # A block's damage changes little from turn to turn, so only the leader's is renewed.
        renewed: set[int] = set()
        while (block := min(added, key=lambda b: added[b] / flops[b])) not in renewed:
            added[block] = damage.without([*order, block]) - so_far
            renewed.add(block)
        so_far += added.pop(block)
        order.append(block)
        yield block


def _sample(subject: Subject, rows: Sequence[Any]) -> list[Any]:
    if subject.captured.origin.generates:
        cut = slice(_WINDOW_TOKENS)
        return [Tokens(row.ids[cut], row.type_ids[cut]) for row in sample_rows(rows, _WINDOWS)]
    return sample_rows(
        rows, int(np.clip(_FLOPS / step_flops(subject.dense_plan, rows).sum(), *_ROWS))
    )


class _Damage:
    def __init__(self, subject: Subject, rows: Sequence[Any]) -> None:
        self.subject, self.body = subject, subject.plain.body
        encoder = subject.encoder
        self.feeds = [encoder.feed([rows[n] for n in batch]) for batch in encoder.batches(rows)]
        self._after = functools.lru_cache(2 * len(self.body))(self._run)
        self.whole = self._outputs([])

    def without(self, gone: Sequence[int]) -> float:
        triples = zip(self._outputs(gone), self.whole, self._after(()), strict=True)
        task = self.subject.task
        return sum(float(divergence(task, a, b, s.read(MASK)).sum()) for a, b, s in triples)

    @torch.no_grad()
    def _outputs(self, gone: Sequence[int]) -> list[dict[str, Tensor]]:
        path = tuple(n for n, op in enumerate(self.body) if set(op.blocks).isdisjoint(gone))
        with on_fitting_device(self.subject.plain) as program, fast_products(self.subject.width):
            found = (state.call(program.head.piece) for state in self._after(path))
            return [dict(zip(program.signature.outputs, own, strict=True)) for own in found]

    def _run(self, path: tuple[int, ...]) -> list[State]:
        if path:
            return list(map(self.body[path[-1]], self._after(path[:-1])))
        program = self.subject.plain
        return [program.embed(program.tensors(feed)) for feed in self.feeds]
