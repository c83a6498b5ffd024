"""Rewrites a cached block's pieces to meet GroupQueryAttention.

That kernel takes queries, keys and values side by side, with their heads joined, and can turn
them by their positions itself.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from depthc.compiler.attention import ATTENDED
from depthc.compiler.cutting import cut_piece
from depthc.compiler.decoder import CachedBlock, TokenEmbed
from depthc.compiler.graphs import (
    arguments,
    aten,
    dims,
    emit,
    op_name,
    placeholders,
    replace_node,
    results,
)
from depthc.compiler.patterns import after_join, before_split, operands
from depthc.compiler.piece import HIDDEN, Piece
from depthc.errors import BackendError

Tables = tuple[Tensor, Tensor]  # The cosines and sines of every position.

_ROTARY_MULTIPLE = 16  # The kernel turns only heads whose size is a multiple of this.


class RotaryTables:
    def __init__(self, embed: TokenEmbed) -> None:
        self.embed = embed
        self._table = functools.cache(self._evaluate)

    def of(self, block: CachedBlock) -> Tables | None:
        """None unless its queries and keys end in the usual rotation."""
        query, key = (_rotation(node) for node in results(block.project.graph)[:2])
        if not query or not key or query[1:] != key[1:] or block.attention.size % _ROTARY_MULTIPLE:
            return None
        cosines, sines = (self._table(str(side.target)) for side in query[1:])
        return None if cosines is None or sines is None else (cosines, sines)

    @torch.no_grad()
    def _evaluate(self, name: str) -> Tensor | None:
        piece, context = self.embed.piece, self.embed.signature.max_length
        side = results(piece.graph)[1 + list(self.embed.row_axes).index(name)]
        of_positions = cut_piece(piece, {placeholders(piece.graph)[1]: "positions"}, [side])
        if context is None or len(of_positions.input_names) > 1:
            return None
        first, second = of_positions(torch.arange(context)[:, None])[0].flatten(1).chunk(2, dim=1)
        return first.contiguous() if torch.equal(first, second) else None


def side_by_side(piece: Piece, *, unturned: bool) -> Piece:
    """A projection that gives one value, [tokens, 1, heads * size]."""
    graph = piece.copy_graph()
    with graph.inserting_before(graph.output_node()):
        rotations = [(node, unturned and _rotation(node)) for node in results(graph)]
        parts = [_joined(graph, found[0] if found else node) for node, found in rotations]
        graph.output_node().args = ((_concatenated(graph, parts),),)
    graph.eliminate_dead_code()
    return Piece(piece, graph)


def after_attention(rest: Piece) -> Piece:
    """It reads the joined heads, and a gated feed-forward layer starts with one product."""
    joined = after_join(placeholders(rest.graph)[rest.input_names.index(ATTENDED)])
    if joined is None:
        raise BackendError("A block does not join its heads after attention. Use target='torch'.")
    piece = cut_piece(rest, {joined: ATTENDED, rest.stream: HIDDEN}, results(rest.graph))
    graph = piece.copy_graph()
    for node in list(graph.nodes):
        siblings = sorted(u for u in node.users if op_name(u) == "linear" and u.args[0] is node)
        if len(siblings) > 1 and len({dims(sibling) for sibling in siblings}) == 1:
            _merge(graph, siblings)
    return Piece(piece, graph)


def _merge(graph: fx.Graph, siblings: Sequence[fx.Node]) -> None:
    """Each product has a fixed cost, which shows when there is one token."""
    if any(weight > siblings[0] for node in siblings for weight in node.all_input_nodes):
        return
    with graph.inserting_before(siblings[0]):
        whole = _concatenated(graph, siblings)
        if op_name(whole) != "linear":
            graph.erase_node(whole)
            return
        parts = emit(graph, aten.chunk.default, whole, len(siblings), -1)
        taken = [graph.call_function(operator.getitem, (parts, i)) for i in range(len(siblings))]
    for sibling, part in zip(siblings, taken, strict=True):
        replace_node(sibling, part)


def _rotation(node: fx.Node) -> tuple[fx.Node, fx.Node, fx.Node] | None:
    """`x` and two side inputs, if the node is `x * cos + cat(-x[half:], x[:half]) * sin`."""
    straight, crossed = operands(node, "add", 2)
    (x, cosines), (swapped, sines) = operands(straight, "mul", 2), operands(crossed, "mul", 2)
    halves, axis = operands(swapped, "cat", 2)
    if axis not in (3, -1) or len(halves) != 2:
        return None
    half = dims(x)[3] // 2 if len(dims(x)) == 4 else None
    back, front = operands(operands(halves[0], "neg", 1)[0], "slice", 3), halves[1]
    sides = [operands(side, "unsqueeze", 1)[0] or side for side in (cosines, sines)]
    if back != (x, 3, half) or operands(front, "slice", 4) != (x, 3, 0, half):
        return None
    return (x, *sides) if all(side.op == "placeholder" for side in sides) else None


def _joined(graph: fx.Graph, heads: fx.Node) -> fx.Node:
    if (unsplit := before_split(heads)) is not None:
        return unsplit
    return emit(graph, aten.flatten.using_ints, emit(graph, aten.transpose.int, heads, 1, 2), 2)


def _concatenated(graph: fx.Graph, parts: Sequence[fx.Node]) -> fx.Node:
    """Linear maps of one input become one product."""
    if len(parts) == 1:
        return parts[0]
    maps: list[Any] = [arguments(part) for part in parts if op_name(part) == "linear"]
    if len(maps) < len(parts) or len({(m["input"], m["bias"] is None) for m in maps}) > 1:
        return emit(graph, aten.cat.default, list(parts), -1)
    weight, bias = (
        None if maps[0][name] is None else emit(graph, aten.cat.default, [m[name] for m in maps])
        for name in ("weight", "bias")
    )
    return emit(graph, aten.linear.default, maps[0]["input"], weight, bias)
