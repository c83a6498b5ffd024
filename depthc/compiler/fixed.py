"""Token routing whose sizes follow from the input's, so that it needs no branch and no host.

Such an op is straight-line code. Its `route` defines it, and backends get a trace of that.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from depthc.compiler import ops
from depthc.compiler.cutting import cut
from depthc.compiler.graphs import dims, example_shape, results, value
from depthc.compiler.opening import OpenBlock, Takers, tokens_at
from depthc.compiler.piece import HIDDEN, MASK, Piece
from depthc.compiler.state import State
from depthc.compiler.tokenwise import FILLED
from depthc.compiler.tracing import memory_of, trace
from depthc.errors import PolicyError, summary_of

WHOLE = 1000  # Shares are in thousandths, so that no backend rounds a count another way.
_TRACED_LENGTH = 211  # The least share of it is above one, a size that export would fix.


class Routed(NamedTuple):
    hidden: Tensor
    depths: Tensor  # How many of the span's blocks each token took.
    filled: list[Tensor]  # For each shorter stream on the way, which of its slots hold a token.


class FixedRouting(ops.Op):
    """`inputs` holds the stream, and each side input that the span reads, for their shapes."""

    position = None

    def __init__(self, span: Sequence[ops.Block], inputs: Mapping[str, fx.Node]) -> None:
        super().__init__()
        self.indices = [block.index for block in span]
        self.index, self.part = span[0].index, span[0].part
        self.inputs = inputs

    @property
    def blocks(self) -> list[int]:
        return self.indices

    def route(self, given: Mapping[str, Tensor]) -> Routed:
        raise NotImplementedError

    def given(self, state: State) -> dict[str, Tensor]:
        return {name: state.read(name) for name in (*self.inputs, MASK)}

    def forward(self, state: State) -> State:
        if len(state.rows) == 0:
            return state
        return replace(state, hidden=self.route(self.given(state)).hidden)

    @cached_property
    def piece(self) -> Piece:
        flat = _Flat(self)
        try:
            traced = trace(flat, flat.example(), flat.free_axes(), batched=False)
        except Exception as error:
            raise PolicyError(
                f"Routing the tokens of block {self.index} does not export ({summary_of(error)})."
            ) from error
        own = {memory_of(weight): weight for weight in self.parameters()}
        weights = {path: own.get(memory_of(w), w) for path, w in traced.weights.items()}
        names = dict(zip(traced.inputs, flat.shapes, strict=True))
        graph = cut(replace(traced, weights=weights), names, results(traced.graph)).graph
        hidden, *filled = results(graph)
        for mask in filled:
            mask.meta[FILLED] = True
        graph.output_node().args = ((hidden,),)
        return Piece(weights, graph)


class _Flat(nn.Module):
    def __init__(self, op: FixedRouting) -> None:
        super().__init__()
        self.op, stream = op, op.inputs[HIDDEN]
        self.shapes = {name: dims(node) for name, node in op.inputs.items()}
        self.shapes[MASK] = self.stream = dims(stream)[:2]

    def example(self) -> list[Tensor]:
        rows, length = example_shape(self.op.inputs[HIDDEN])[:2]
        sizes = dict(zip(self.stream, (rows, max(length, _TRACED_LENGTH)), strict=True))

        def blank(shape: Any, usual: Sequence[int], dtype: torch.dtype) -> Tensor:
            pairs = zip(shape, usual, strict=True)
            wanted = [n if isinstance(size, int) else sizes.get(size, n) for size, n in pairs]
            return torch.empty(wanted, dtype=dtype)

        inputs = [blank(dims(n), example_shape(n), value(n).dtype) for n in self.op.inputs.values()]
        return [*inputs, blank(self.stream, (rows, length), torch.bool)]

    def free_axes(self) -> list[list[int]]:
        shapes = self.shapes.values()
        return [[a for a, size in enumerate(s) if not isinstance(size, int)] for s in shapes]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given, known = dict(zip(self.shapes, tensors, strict=True)), dict[Any, Any]()
        for name, shape in self.shapes.items():
            for formula, size in zip(shape, given[name].shape, strict=True):
                torch._check(known.setdefault(formula, size) == size)
        routed = self.op.route(given)
        return routed.hidden, *routed.filled


class TopTokens(FixedRouting):
    """In each turn the tokens that the gate scores highest take the span, and the rest pass by.

    `shares` has each turn's share of a row's real tokens. One that has passed by stays out.
    """

    def __init__(
        self,
        span: Sequence[ops.Block],
        inputs: Mapping[str, fx.Node],
        gate: Piece,
        shares: Sequence[int],
    ) -> None:
        super().__init__(span, inputs)
        self.span = nn.ModuleList(map(OpenBlock, span))
        self.gate, self.shares = gate, shares

    @property
    def blocks(self) -> list[int]:
        return self.indices * len(self.shares)

    def route(self, given: Mapping[str, Tensor]) -> Routed:
        now, going = dict(given), given[MASK]
        count, depths, filled = going.sum(1, keepdim=True), going * 0, []
        block: Any
        for share in self.shares:
            if share == WHOLE:
                for block in self.span:
                    now[HIDDEN] = block.on(now.__getitem__)
            else:
                # Every row has as many slots as one with no padding needs.
                slots = torch.arange(share_of(going.shape[1], share), device=going.device)
                filled.append(slots * WHOLE < share * count)
                going = self._turn(now, going, slots.shape[0], share * count)
            depths = depths + going * len(self.indices)
        return Routed(now[HIDDEN], depths, filled)

    def _turn(self, now: dict[str, Tensor], going: Tensor, slots: Any, quota: Tensor) -> Tensor:
        """Updates the stream, and gives the tokens that took the turn."""
        tokens = now[HIDDEN].flatten(0, 1).unsqueeze(1)
        scores = self.gate(tokens, going.new_ones(tokens.shape[:2]))[0].reshape(going.shape)
        ranks = ranks_of(outranked_by(scores, going), going)
        going = ranks * WHOLE < quota
        takers = Takers(places_of(ranks, slots), lambda own: tokens_at(own, ranks * going))
        block: Any
        for block in self.span:
            old, new = now[HIDDEN], takers.spread(block.on(now.__getitem__, takers))
            if torch.is_grad_enabled():  # This adds nothing, and tells the gate what a block gave.
                soft = scores.sigmoid().unsqueeze(2)
                new = new + (soft - soft.detach()) * (new - old)
            now[HIDDEN] = torch.where(going.unsqueeze(2), new, old)
        return going


def share_of(count: Any, share: int) -> Any:
    """Rounded up."""
    return (count * share + WHOLE - 1) // WHOLE


def outranked_by(scores: Tensor, among: Tensor) -> Tensor:
    """[rows, i, j]: whether j is `among` those ranked, and is ahead of i. The earlier wins a tie.

    TensorRT 8.5 cannot sort a length that varies, and engines break ties in their own ways.
    """
    theirs, own = scores.unsqueeze(1), scores.unsqueeze(2)
    places = torch.arange(scores.shape[1], device=scores.device)
    tied = (theirs == own) & (places < places.unsqueeze(1))
    return ((theirs > own) | tied) & among.unsqueeze(1)


def ranks_of(outranked: Tensor, among: Tensor) -> Tensor:
    """From 0. Tokens that are not among those ranked get one that no slot has."""
    return torch.where(among, outranked.float().sum(2).long(), among.shape[1])


def places_of(ranks: Tensor, slots: Any) -> Tensor:
    """[rows, slots]: the token of each rank, or token 0 where there is none."""
    return in_slots(ranks, slots).argmax(2)


def in_slots(numbers: Tensor, slots: Any) -> Tensor:
    """[rows, slots, tokens]: 1 where the token has the slot's number."""
    return (numbers.unsqueeze(1) == torch.arange(slots, device=numbers.device).unsqueeze(1)).float()
