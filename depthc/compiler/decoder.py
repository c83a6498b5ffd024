"""The ops of a language model with a cache. The control ops are the same as any model's."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from depthc.compiler import ops
from depthc.compiler.attention import ATTENDED, Opened
from depthc.compiler.cutting import cut_piece
from depthc.compiler.graphs import results
from depthc.compiler.piece import HIDDEN, MASK, Piece
from depthc.compiler.state import State
from depthc.compiler.tokens import Cache, Layout, TokenState
from depthc.runtime.signature import KEEP_INPUT, PATH_INPUT, PROMPT_ROUTE_INPUT

CACHE = "cache"  # Among the interpreter's inputs. Without it, nothing outlasts the call.


class TokenEmbed(ops.Embed):
    """Makes a row of each real token. Its piece reads token ids and positions."""

    def forward(self, inputs: Mapping[str, Any]) -> TokenState:
        ids = inputs["input_ids"]
        layout = Layout(inputs["attention_mask"] != 0, ids.shape[1])
        hidden, *sides = self.piece(ids[layout.real][:, None], layout.positions[:, None])
        mask = hidden.new_ones(hidden.shape[:2], dtype=torch.bool)
        return TokenState(
            hidden,
            torch.arange(len(hidden), device=hidden.device),
            len(hidden),
            dict(zip(self.row_axes, sides, strict=True)) | {MASK: mask},
            {**self.row_axes, MASK: 0},
            layout=layout,
            cache=inputs.get(CACHE) or Cache(layout.mask.shape[1]),
            parked=hidden,
            prompt_route=inputs.get(PROMPT_ROUTE_INPUT),
            path=inputs.get(PATH_INPUT),
            kept=int(inputs.get(KEEP_INPUT, 0)),
        )


class CachedBlock(ops.Block):
    """A block whose every visit has a slot in the cache. Its `piece` is what follows attention.

    A token that skips it still leaves keys and values, made from its stream as it is.
    """

    def __init__(self, block: ops.Block, opened: Opened) -> None:
        super().__init__(block.index, opened.rest, part=block.part)
        self.attention = opened.attention
        self.project = opened.project
        query, *keys = results(opened.project.graph)
        self.query, self.keys = (_giving(opened.project, ends) for ends in ([query], keys))

    def forward(self, state: State) -> State:
        assert isinstance(state, TokenState)
        past = state.cache.write(state.visits, state.layout, *state.everyone().call(self.keys))
        state = replace(state, visits=state.visits + 1)
        if len(state.rows) == 0:
            return state
        attended = state.attend(self.attention, state.call(self.query)[0], past)
        inputs = (attended if n == ATTENDED else state.read(n) for n in self.piece.input_names)
        return replace(state, hidden=self.piece(*inputs)[0])


class TokenAnswer(ops.Head):
    """The model's head, for every token wherever it stopped, laid out as the input was."""

    def forward(self, state: State) -> State:
        assert isinstance(state, TokenState)
        return replace(state, answers=self.piece(state.grid()[:, -state.kept :]))


def _giving(piece: Piece, ends: list[torch.fx.Node]) -> Piece:
    return cut_piece(piece, {piece.stream: HIDDEN}, ends)
