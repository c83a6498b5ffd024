"""Rewrites a block to take any number of tokens, each of which may stand for several."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn

from depthc.compiler.graphs import arguments, aten, descendants, dims, op_name, results, value
from depthc.compiler.halves import halves
from depthc.compiler.piece import HIDDEN, Piece

SIZES = "sizes"  # [rows, tokens]: how many each stands for; 0 for padding.
_BIAS = "bias"
_UNSEEN = -1e4  # Within fp16.


class WeighedBlock(nn.Module):
    """Attention adds the log of a token's size to its score, so it counts as its copies would."""

    def __init__(self, block: Piece, focus: float) -> None:
        super().__init__()
        first, second = halves(block) or (block, None)
        graph = _any_length(first)
        attentions = _weigh(graph, first)
        self.scale, self.focus = None, focus
        if focus and attentions:
            query, key = (arguments(attentions[0])[name] for name in ("query", "key"))
            if dims(query) == dims(key):
                self.scale = arguments(attentions[0])["scale"] or 1 / math.sqrt(dims(key)[-1])
                graph.output_node().args = ((*results(graph), query, key),)
        self.first = Piece(first, graph)
        self.second = second and Piece(second, _any_length(second))

    def attend(self, given: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The stream after attention, and how much each token matters."""
        sizes = given[SIZES]
        bias = torch.where(sizes > 0, sizes.clamp(min=1).log(), _UNSEEN)[:, None, None]
        inputs = (bias if name == _BIAS else given[name] for name in self.first.input_names)
        hidden, *heads = self.first(*inputs)
        if self.scale is None:
            return hidden, sizes
        query, key = (part.detach() for part in heads)
        scores = (key @ (query[:, :, :1] * self.scale).transpose(2, 3)).transpose(2, 3) + bias
        heeded = scores.softmax(-1).mean(1).squeeze(1)
        if self.focus == 1:
            return hidden, heeded
        return hidden, heeded.pow(self.focus) * sizes.pow(1 - self.focus)

    def finish(self, given: Mapping[str, Tensor]) -> Tensor:
        if self.second is None:
            return given[HIDDEN]
        return self.second(*(given[name] for name in self.second.input_names))[0]


def _any_length(piece: Piece) -> fx.Graph:
    """An image's number of patches is written into each reshape."""
    graph, length = piece.copy_graph(), dims(piece.stream)[1]
    for node in list(graph.nodes) if isinstance(length, int) else ():
        if op_name(node) in ("reshape", "expand") and length in (shape := list(node.args[1])):
            with graph.inserting_before(node):
                shape[shape.index(length)] = graph.call_function(
                    aten.sym_size.int, (_stream(graph), 1)
                )
            node.update_arg(1, shape)
    return graph


def _weigh(graph: fx.Graph, piece: Piece) -> list[fx.Node]:
    """Adds the bias wherever the stream's tokens are attended to. Gives the fused calls."""
    length, carried, fused = dims(piece.stream)[1], descendants(graph, [_stream(graph)]), []
    with graph.inserting_after(_stream(graph)):
        bias = graph.placeholder(_BIAS)
    for node in list(graph.nodes):
        with graph.inserting_before(node):
            if op_name(node) == "scaled_dot_product_attention" and node.args[1] in carried:
                given = arguments(node)
                given["attn_mask"] = _with_mask(graph, bias, given["attn_mask"])
                node.args, node.kwargs = node.args[:3], dict(list(given.items())[3:])
                fused.append(node)
            elif op_name(node) in ("softmax", "_softmax") and dims(node)[-2:] == (length, length):
                own = (
                    bias
                    if len(dims(node)) == 4
                    else graph.call_function(aten.squeeze.dim, (bias, 1))
                )
                node.update_arg(0, graph.call_function(aten.add.Tensor, (node.args[0], own)))
    return fused


def _with_mask(graph: fx.Graph, bias: fx.Node, mask: Any) -> fx.Node:
    if mask is None:
        return bias
    if value(mask).dtype == torch.bool:
        return graph.call_function(aten.where.ScalarOther, (mask, bias, _UNSEEN))
    return graph.call_function(aten.add.Tensor, (mask, bias))


def _stream(graph: fx.Graph) -> fx.Node:
    return next(node for node in graph.nodes if node.target == HIDDEN)
