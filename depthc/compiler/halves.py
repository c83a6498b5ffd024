"""Splits a block into its attention and its feed-forward layer, from data flow alone."""

from __future__ import annotations

from torch import fx

from depthc.compiler.cutting import cut_piece
from depthc.compiler.graphs import Dims, descendants, dims, op_name, results
from depthc.compiler.piece import HIDDEN, Piece
from depthc.compiler.stacks import bottlenecks


def halves(block: Piece) -> tuple[Piece, Piece] | None:
    """None for a block that runs the two side by side, or lacks one."""
    middle = _middle(block)
    if middle is None:
        return None
    first = cut_piece(block, {block.stream: HIDDEN}, [middle])
    return first, cut_piece(block, {middle: HIDDEN}, results(block.graph))


def _middle(block: Piece) -> fx.Node | None:
    """Where the stream forks for the last residual branch, after tokens were last mixed.

    Cutting at the fork gives each half its own norm, whether that comes before or after it.
    """
    stream = dims(block.stream)
    carried = descendants(block.graph, [block.stream])
    flow = [node for node in block.graph.nodes if node in carried and node.op != "output"]
    mixing = [node for node in flow if _attends(node, stream)]
    products = [node for node in flow if op_name(node) in ("linear", "addmm", "matmul")]
    for node in bottlenecks(flow):
        forks = sum(user in carried for user in node.users) > 1
        between = mixing and products and mixing[-1] < node < products[-1]
        if between and forks and dims(node) == stream:
            return node
    return None


def _attends(node: fx.Node, stream: Dims) -> bool:
    over_tokens = op_name(node) in ("softmax", "_softmax") and dims(node)[-1:] == stream[1:2]
    return over_tokens or op_name(node) == "scaled_dot_product_attention"
