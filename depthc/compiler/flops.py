"""Counts the FLOPs of matrix products and convolutions, as a function of a row's length."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.utils.flop_counter import FlopCounterMode

from depthc.compiler import ops
from depthc.compiler.decoder import CachedBlock
from depthc.compiler.fixed import WHOLE, FixedRouting
from depthc.compiler.graphs import (
    EXPERT_PRODUCTS,
    constant_nodes,
    dims,
    example_shape,
    example_size,
    expression,
    is_tensor,
    op_name,
    results,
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

# A count is at most quadratic in the length, so three lengths determine it. At these, no share
# of a row's tokens is rounded.
_LENGTHS = (WHOLE, 2 * WHOLE, 3 * WHOLE)


def unpriced_plan(program: Program) -> list[Step]:
    """Enough to turn routes into paths, with nothing traced."""
    steps = (op for op in program.body if not isinstance(op, ops.ReadPath))
    return [Step(_kind(op), op.blocks, Cost(), Cost(), op.part) for op in steps]


def _kind(op: ops.Op) -> str:
    return "block" if isinstance(op, ops.Block) else type(op).__name__.lower()


def plan_of(program: Program, packed: bool, staged: bool = False) -> list[Step]:
    """The program's steps with their costs. `packed` says that padding skips tokenwise work.

    In a stage, attention has a query for every place of the grid.
    """
    program = program.with_body([op for op in program.body if not isinstance(op, ops.ReadPath)])
    if program.origin.generates:
        return _token_plan(program)
    # An image's side is not a row's length, so its pieces are counted at the example's size.
    by_length = getattr(dims(program.stream_at(0))[1], "is_Symbol", False)
    cost = functools.cache(lambda p: piece_cost(p, packed) if by_length else _example_cost(p))

    def step(op: ops.Op) -> Step:
        kind = _kind(op)
        if isinstance(op, FixedRouting):
            return Step(kind, op.blocks, cost(op.piece), Cost(), op.part)
        if program.routes_tokens:
            return _grid_step(program, op, cost, staged)
        if isinstance(op, ops.SpanControl):
            span = sum((cost(block.piece) for block in op.body), Cost())
            return Step(kind, op.blocks, span, cost(op.gate), op.part, cap=op.cap)
        total = sum((cost(piece) for piece in op.modules() if isinstance(piece, Piece)), Cost())
        return Step(kind, op.blocks, total, Cost(), op.part)

    first = piece_cost(program.embed.piece, False) if by_length else cost(program.embed.piece)
    return [Step("embed", [], first, Cost()), *map(step, [*program.body, program.head])]


def _grid_step(program: Program, op: ops.Op, cost: Callable[[Piece], Cost], staged: bool) -> Step:
    """Where tokens take their own routes: what a row pays, and what each of its tokens does."""

    def by_token(*pieces: Piece | None) -> int:
        lengths = {p: example_shape(next(iter(p.graph.nodes)))[1] for p in pieces if p}
        return sum(_example_cost(piece).fixed // length for piece, length in lengths.items())

    if isinstance(op, ops.Head):
        if any(isinstance(other, ops.Exit) for other in program.body):
            return Step("head", [], Cost(), Cost(), token_cost=by_token(op.piece))
        return Step("head", [], cost(op.piece), Cost())
    blocks: list[Any] = [op] if isinstance(op, ops.Block) else getattr(op, "body", [])
    few = {block: block.few.keys for block in blocks if block.few and not staged}
    return Step(
        _kind(op),
        op.blocks,
        sum((cost(few.get(block, block.mix)) for block in blocks), Cost()),
        Cost(),
        op.part,
        cap=getattr(op, "cap", 1),
        token_cost=sum(by_token(block.query, block.piece) for block in blocks),
        token_gate_cost=by_token(getattr(op, "gate", None), getattr(op, "head", None)),
        token_pair_cost=sum(4 * dims(results(few[b].graph)[0])[2] for b in blocks if b in few),
    )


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
            return Step(_kind(op), op.blocks, cost, Cost(), op.part, keys)
        return Step(
            _kind(op), op.blocks, cost, Cost(once(op.gate)), op.part, keys * op.per_token, op.cap
        )

    embed, head = (Cost(once(op.piece)) for op in (program.embed, program.head))
    body = map(step, program.body)
    return [Step("embed", [], embed, Cost()), *body, Step("head", [], head, Cost())]


def piece_cost(piece: Piece, packed: bool) -> Cost:
    """The cost of one row. Work on weights alone is done once, at compile time, and is free."""
    stream = dims(piece.stream)
    packable = packable_nodes(piece.graph, piece.stream) if packed else set()
    total = Cost()
    for node in _products(piece):
        counts = [_count(node.target, *_meta_call(node, stream, n)) for n in _LENGTHS]
        square, linear, fixed = (round(term) for term in np.polyfit(_LENGTHS, counts, 2))
        if node in packable:
            total += Cost(fixed, per_token=linear)
        else:
            total += Cost(fixed, per_position=linear, per_pair=square)
    return total


def _example_cost(piece: Piece) -> Cost:
    """Of one row of the example that the piece was traced on."""

    def shaped(source: fx.Node) -> Any:
        if not is_tensor(source):
            return example_size(value(source))
        return _Shaped(example_shape(source), value(source).dtype)

    calls: Any = (fx.map_arg((n.target, n.args, n.kwargs), shaped) for n in _products(piece))  # type: ignore[type-var]
    total = sum(_count(*call) for call in calls)
    return Cost(total // example_shape(next(iter(piece.graph.nodes)))[0])


def _products(piece: Piece) -> list[fx.Node]:
    constants = constant_nodes(piece.graph)
    return [n for n in piece.graph.nodes if op_name(n) in _PRODUCTS and n not in constants]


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
