"""A language model's blocks, on the tokens of several inputs at once, with no padding."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from depthc.compiler.attention import ATTENDED, Attention
from depthc.compiler.decoder import CachedBlock
from depthc.compiler.piece import HIDDEN
from depthc.evaluation.language.likelihood import Ids, Request
from depthc.fitting.subject import Subject
from depthc.searching.prefixes import Visit
from depthc.searching.problems.problem import Walk

_HEAD_ROWS = 128  # Bounds the logits' memory.


class Scored(NamedTuple):
    """For each token of a continuation."""

    log_probabilities: np.ndarray
    picks: np.ndarray
    picks_log_probabilities: np.ndarray


@dataclass(frozen=True)
class TokenTree:
    """Texts that share their beginnings, with each shared token once. The first text is first."""

    ids: list[int]
    positions: list[int]
    lines: list[list[int]]  # For each text, its tokens' places here.

    @classmethod
    def of(cls, texts: Sequence[Ids], first_position: int = 0) -> TokenTree:
        tree, places = cls([], [], []), dict[tuple[int, int], int]()
        for text in texts:
            line = [-1]
            for position, token in enumerate(text, first_position):
                line.append(places.setdefault((line[-1], token), len(places)))
                if line[-1] == len(tree.ids):
                    tree.ids.append(token)
                    tree.positions.append(position)
            tree.lines.append(line[1:])
        return tree

    def distances(self) -> Tensor:
        """[tokens, earlier tokens and these]: how far back each lies; negative if not in view."""
        earlier, positions = self.positions[0], torch.tensor(self.positions)
        together = torch.zeros(len(positions), len(positions), dtype=torch.bool)
        for line in map(torch.tensor, self.lines):
            together[line[:, None], line] = True
        own = (positions[:, None] - positions).where(together, -1)
        return torch.cat([positions[:, None] - torch.arange(earlier), own], dim=1)


class Tokens:
    """With `pasts`, each tree goes on from the keys and values that an earlier walk left."""

    def __init__(
        self,
        subject: Subject,
        trees: Sequence[TokenTree],
        cost: Counter[str],
        pasts: Sequence[Walk] = (),
    ) -> None:
        self.program, self.plan = subject.plain, subject.plain_plan
        self.blocks, embed = self.program.body, self.program.embed
        self.trees, self.pasts, self.cost = trees, pasts, cost
        self.distances = [tree.distances().to(embed.piece.device) for tree in trees]
        ids, positions = (
            torch.tensor([[n] for t in trees for n in getattr(t, name)], device=embed.piece.device)
            for name in ("ids", "positions")
        )
        sizes = [len(tree.ids) for tree in trees]
        self.starts, *sides = (whole.split(sizes) for whole in embed.piece(ids, positions))
        self.sides = dict(zip(embed.row_axes, sides, strict=True))

    def block(self, index: int, walks: Sequence[Walk]) -> list[Visit]:
        """Each walk's stream, and its keys and values so far."""
        block, cost = self.blocks[index], self.plan[1 + index].cost
        assert isinstance(block, CachedBlock)
        sizes = [len(walk.hidden) for walk in walks]
        seen = sum(sum(self.trees[walk.place].positions) for walk in walks) + sum(sizes)
        self.cost["flops"] += cost.fixed * sum(sizes) + cost.per_position * seen
        known = {name: torch.cat([s[w.place] for w in walks]) for name, s in self.sides.items()}
        known[HIDDEN] = torch.cat([walk.hidden for walk in walks])
        projected = block.project(*map(known.__getitem__, block.project.input_names))
        by_walk = zip(*(part.transpose(0, 2).split(sizes, 2) for part in projected), strict=True)
        results = [
            self._attend(block.attention, w, *p) for w, p in zip(walks, by_walk, strict=True)
        ]
        known[ATTENDED] = torch.cat([attended.transpose(0, 2) for attended, *_ in results])
        streams = block.piece(*map(known.__getitem__, block.piece.input_names))[0].split(sizes)
        return [(hidden, *left) for hidden, (_, *left) in zip(streams, results, strict=True)]

    def score(
        self, walks: Sequence[Walk], requests: Sequence[Sequence[Request]]
    ) -> list[list[Scored]]:
        """For each walk and each of its tree's texts. The head reads no token of a prompt."""
        first, places = 0, []
        for walk, own in zip(walks, requests, strict=True):
            lines = zip(self.trees[walk.place].lines, own, strict=True)
            places += [first + place for line, (_, ids) in lines for place in line[-len(ids) :]]
            first += len(walk.hidden)
        hidden = torch.cat([walk.hidden for walk in walks])
        wanted = [token for own in requests for _, ids in own for token in ids]
        read, which = torch.tensor(places, device=hidden.device).unique(return_inverse=True)
        tokens, found = which.new_tensor(wanted), hidden.new_empty(3, len(wanted))
        for start in range(0, len(read), _HEAD_ROWS):
            logits = self.logits(hidden[read[start : start + _HEAD_ROWS]])
            here = (which >= start) & (which < start + _HEAD_ROWS)
            rows, (best, picks) = which[here] - start, logits.max(-1)
            behind = logits[rows, tokens[here]] - best[rows]
            # In place, because a fresh array of this size takes longer than the sum does.
            total = logits.sub_(best[:, None]).exp_().sum(-1).log()[rows]
            found[:, here] = torch.stack([behind - total, picks[rows], -total])
        parts = iter(found.cpu().split([len(ids) for own in requests for _, ids in own], dim=1))
        return [[Scored(*next(parts).double().numpy()) for _ in own] for own in requests]

    def logits(self, hidden: Tensor) -> Tensor:
        self.cost["flops"] += self.plan[-1].cost.fixed * len(hidden)
        return self.program.head.piece(hidden)[0].squeeze(1)

    def _attend(self, attention: Attention, walk: Walk, queries: Tensor, *new: Tensor) -> Visit:
        if self.pasts:
            earlier = self.pasts[walk.place].left[walk.done]
            new = tuple(torch.cat(pair, dim=2) for pair in zip(earlier, new, strict=True))
        back = self.distances[walk.place]
        seen = (back >= 0) & (back < (attention.window or back.shape[1]))
        attended = functional.scaled_dot_product_attention(
            queries, new[0], new[1], seen, scale=attention.scale, enable_gqa=True
        )
        return attended, *new
