"""Finds causal attention in a block's graph, and cuts the block open around it.

All else in a language model treats each token on its own, so the parts can run on any tokens.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import fx

from depthc.compiler.cutting import cut_piece
from depthc.compiler.graphs import (
    arguments,
    aten,
    dims,
    emit,
    op_name,
    placeholders,
    replace_node,
    results,
    value,
)
from depthc.compiler.piece import HIDDEN, Piece
from depthc.errors import CaptureError

ATTENDED = "attended"

_PROBE_LENGTH, _PROBE_WINDOW = 8, 3


@dataclass(frozen=True)
class Attention:
    heads: int
    key_heads: int
    size: int  # Of one head.
    scale: float
    window: int | None  # How many tokens a token sees, itself included.


@dataclass(frozen=True)
class Opened:
    attention: Attention
    project: Piece  # Gives queries, keys and values, as [rows, heads, tokens, size].
    rest: Piece  # Reads the stream and ATTENDED.


def open_block(block: Piece, window_of: Callable[[str], int | None]) -> Opened | None:
    """None if it has no attention. `window_of` knows the masks among the side inputs."""
    graph = block.copy_graph()
    calls = [node for node in graph.nodes if op_name(node) == "scaled_dot_product_attention"]
    if not calls:
        return None
    given = arguments(calls[0])
    mask = given["attn_mask"]
    if len(calls) > 1 or not (given["is_causal"] if mask is None else mask.op == "placeholder"):
        raise CaptureError("a block attends twice, or makes a mask or a bias of its own")
    _separate_projections(graph)
    query, key, values = (_unrepeated(operand) for operand in calls[0].args[:3])
    if len(dims(query)) != 4 or dims(key) != dims(values):
        raise CaptureError("its keys and values differ in shape")
    size = dims(query)[3]
    scale = given["scale"] or 1 / math.sqrt(size)
    window = None if mask is None else window_of(str(mask.target))
    stream = next(node for node in placeholders(graph) if node.target == HIDDEN)
    return Opened(
        Attention(dims(query)[1], dims(key)[1], size, scale, window),
        cut_piece(block, {stream: HIDDEN}, [query, key, values]),
        cut_piece(block, {calls[0]: ATTENDED, stream: HIDDEN}, results(graph)),
    )


@torch.no_grad()
def mask_window(embedding: Piece, mask: fx.Node) -> int | None:
    """The width of a causal mask that the embedding makes; None if it is not limited.

    A real window is too wide to try, so the number that sets it is swapped for a small one.
    """
    inputs = {node: str(node.target) for node in placeholders(embedding.graph)}
    probe = cut_piece(embedding, inputs, [mask])
    offsets = [node for node in probe.graph.nodes if op_name(node) == "sub"]
    offsets = [node for node in offsets if isinstance(node.args[1], int) and node.args[1] > 0]
    window = offsets[0].args[1] if len(offsets) == 1 else None
    if window is not None:
        offsets[0].update_arg(1, _PROBE_WINDOW)
        probe.recompile()
    ones = torch.ones(2, _PROBE_LENGTH, dtype=torch.int64)
    (found,) = probe(ones, ones, ones.cumsum(1) - 1)
    band = torch.ones(_PROBE_LENGTH, _PROBE_LENGTH, dtype=torch.bool).tril()
    band = band if window is None else band.triu(1 - _PROBE_WINDOW)
    if found.dtype != torch.bool or not (found == band).all():
        raise CaptureError("its mask is neither causal nor a sliding window")
    return window


def _unrepeated(heads: fx.Node) -> fx.Node:
    """Keys as they were before each head was copied for its group of queries."""
    node = heads
    for name in ("reshape", "expand", "unsqueeze"):
        if op_name(node) != name:
            return heads
        axis, node = node.args[1], node.all_input_nodes[0]
    return node if axis == 2 else heads


def _separate_projections(graph: fx.Graph) -> None:
    """One product that is then split becomes several, so that keys can be made alone."""
    for split in [node for node in graph.nodes if op_name(node) in ("split", "chunk")]:
        product = split.all_input_nodes[0]
        if op_name(product) != "linear" or arguments(split)["dim"] not in (2, -1):
            continue
        given = arguments(product)
        edges = [0, *itertools.accumulate(int(part.shape[-1]) for part in value(split))]
        for reader in [user for user in split.users if user.target is operator.getitem]:
            span = edges[reader.args[1] : reader.args[1] + 2]
            with graph.inserting_before(reader):
                weights = [
                    None if whole is None else emit(graph, aten.slice.Tensor, whole, 0, *span)
                    for whole in (given["weight"], given["bias"])
                ]
                linear = graph.call_function(aten.linear.default, (given["input"], *weights))
                replace_node(reader, linear)
