"""An engine for the decoding loop, in which each row goes on along a path of its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from depthc.fitting.subject import Subject
from depthc.searching.problems.problem import Walk, in_step
from depthc.searching.problems.tokens import Tokens, TokenTree


@dataclass
class Continuing:
    subject: Subject
    prompts: Tokens
    read: Sequence[Walk]  # Each prompt's, finished.
    _last: dict[int, Walk] = field(default_factory=dict)

    def with_cache(self, rows: int, capacity: int) -> Continuing:
        return self

    def run(self, feed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        mask = feed["attention_mask"]
        rows = np.flatnonzero(mask[:, -1]).tolist()
        if self._last:
            trees = [
                TokenTree.of([feed["input_ids"][r].tolist()], int(mask[r].sum()) - 1) for r in rows
            ]
            step = Tokens(self.subject, trees, self.prompts.cost, [self._last[row] for row in rows])
            walks = [Walk(i, self.read[row].path, step.starts[i]) for i, row in enumerate(rows)]
            for block, due in in_step(walks):
                for walk, visit in zip(due, step.block(block, due), strict=True):
                    walk.advance(visit)
        else:
            walks = list(self.read)
        self._last = dict(zip(rows, walks, strict=True))
        found = self.prompts.logits(torch.cat([walk.hidden[-1:] for walk in walks])).cpu().numpy()
        logits = np.zeros((len(mask), 1, found.shape[1]), np.float32)
        logits[rows, 0] = np.nan_to_num(found)
        return {"logits": logits}
