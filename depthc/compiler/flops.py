"""Counts the FLOPs of matrix products and convolutions, as a function of a row's length."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.utils.flop_counter import FlopCounterMode

from depthc.compiler import ops
from depthc.compiler.decoder import CachedBlock
from depthc.compiler.graphs import (
    EXPERT_PRODUCTS,
    constant_nodes,
    dims,
    expression,
    is_tensor,
    op_name,
    symbols,
    value,
)
from depthc.compiler.piece import Piece
from depthc.compiler.program import Program
from depthc.compiler.tokenwise import packable_nodes
from depthc.runtime.plan import Cost, Step

_PRODUCTS = {"linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum"}
_PRODUCTS |= {"conv1d", "conv2d", "conv3d", "convolution", "scaled_dot_product_attention"}
_PRODUCTS |= set(EXPERT_PRODUCTS)

# A count is at most quadratic in the length, so three lengths determine it.
_LENGTHS = (16, 32, 48)


def plan_of(program: Program, packed: bool) -> list[Step]:
    """The program's steps with their costs. `packed` says that padding skips tokenwise work."""
    program = program.with_body([op for op in program.body if not isinstance(op, ops.ReadPath)])
    if program.origin.generates:
        return _token_plan(program)
    cost = functools.cache(lambda piece: piece_cost(piece, packed))

    def step(op: ops.Op) -> Step:
        kind = type(op).__name__.lower()
        if isinstance(op, ops.SpanControl):
            span = sum((cost(block.piece) for block in op.body), Cost())
            return Step(kind, op.blocks, span, cost(op.gate), op.part, cap=op.cap)
        total = sum((cost(piece) for piece in op.modules() if isinstance(piece, Piece)), Cost())
        return Step(kind, op.blocks, total, Cost(), op.part)

    embed = Step("embed", [], piece_cost(program.embed.piece, packed=False), Cost())
    return [embed, *map(step, [*program.body, program.head])]


def _token_plan(program: Program) -> list[Step]:
    """Costs for one token. A gate that reads the prompt is charged to every token."""
    once = functools.cache(lambda piece: int(piece_cost(piece, packed=False).at(1, 1)))

    def block_cost(block: ops.Block) -> Cost:
        if not isinstance(block, CachedBlock):
            return Cost(once(block.piece))
        attending = 4 * block.attention.heads * block.attention.size
        return Cost(once(block.project) + once(block.piece), per_position=attending)

    def step(op: ops.Op) -> Step:
        if isinstance(op, ops.Leave):
            return Step("leave", [], Cost(once(op.gate)), Cost())
        blocks = [op] if isinstance(op, ops.Block) else op.body
        assert isinstance(blocks, list)
        cost = sum(map(block_cost, blocks), Cost())
        keys = sum(once(block.keys) for block in blocks if isinstance(block, CachedBlock))
        if not isinstance(op, ops.SpanControl):
            kind = "block" if isinstance(op, ops.Block) else "parallel"
            return Step(kind, op.blocks, cost, Cost(), op.part, keys)
        kind, gate = type(op).__name__.lower(), Cost(once(op.gate))
        return Step(kind, op.blocks, cost, gate, op.part, keys * op.per_token, op.cap)

    embed, head = (Cost(once(op.piece)) for op in (program.embed, program.head))
    body = map(step, program.body)
    return [Step("embed", [], embed, Cost()), *body, Step("head", [], head, Cost())]


def piece_cost(piece: Piece, packed: bool) -> Cost:
    """The cost of one row. Work on weights alone is done once, at compile time, and is free."""
    stream = dims(piece.stream)
    constants = constant_nodes(piece.graph)
    packable = packable_nodes(piece.graph, piece.stream) if packed else set()
    total = Cost()
    for node in piece.graph.nodes:
        if op_name(node) in _PRODUCTS and node not in constants:
            counts = [_count(node.target, *_meta_call(node, stream, n)) for n in _LENGTHS]
            square, linear, fixed = (round(term) for term in np.polyfit(_LENGTHS, counts, 2))
            if node in packable:
                total += Cost(fixed, per_token=linear)
            else:
                total += Cost(fixed, per_position=linear, per_pair=square)
    return total


@dataclass(frozen=True)
class _Shaped:
    shape: tuple[int, ...]
    dtype: torch.dtype


def _meta_call(node: fx.Node, stream: tuple[Any, ...], length: int) -> Any:
    """The node's arguments for one row of that length, with each tensor as its shape."""

    def at_length(size: int | torch.SymInt) -> int:
        # Any other size that varies, such as a second input's length, is taken to be this length.
        formula = expression(size)
        known = dict.fromkeys(symbols(formula), length) | {stream[0]: 1}
        return formula if isinstance(formula, int) else int(formula.xreplace(known))

    def shaped(source: fx.Node) -> Any:
        if not is_tensor(source):
            return at_length(value(source))
        return _Shaped(tuple(map(at_length, value(source).shape)), value(source).dtype)

    return fx.map_arg((node.args, node.kwargs), shaped)


@functools.lru_cache(maxsize=1024)
def _count(target: Any, args: Any, kwargs: Any) -> int:
    if target.overloadpacket.__name__ in EXPERT_PRODUCTS:
        return 2 * math.prod(args[0].shape) * args[1].shape[-1]

    def on_meta(item: Any) -> Any:
        if isinstance(item, _Shaped):
            return torch.empty(item.shape, dtype=item.dtype, device="meta")
        return item

    meta_args, meta_kwargs = fx.node.map_aggregate((args, kwargs), on_meta)
    with FlopCounterMode(display=False) as counter:
        target(*meta_args, **meta_kwargs)
    return counter.get_total_flops()
