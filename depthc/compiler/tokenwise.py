"""Which nodes of a piece treat every token on its own.

Such nodes can run on any subset of the tokens: on the real ones, or on the one that a head reads.
"""

from __future__ import annotations

import operator

import torch
from torch import fx

from depthc.compiler.graphs import Dims, arguments, descendants, dims, is_tensor, op_name
from depthc.compiler.piece import HIDDEN, Piece

FILLED = "filled"  # Marks the mask of a stream that is shorter than its piece's own.

_POINTWISE_WITHOUT_TAG = {"gelu", "silu", "mish", "to", "_to_copy", "type_as"}
_ALONG_ONE_AXIS = {"cat", "chunk", "glu", "slice", "softmax", "split", "split_with_sizes"}
_REDUCTIONS = {"mean", "sum", "var", "linalg_vector_norm"}


def holds_tokens(node: object, stream: Dims) -> bool:
    """Whether the node is shaped [rows, tokens, features], as the stream is."""
    if not isinstance(node, fx.Node) or len(stream) != 3:
        return False
    return len(dims(node)) == 3 and dims(node)[:2] == stream[:2]


def tokenwise_nodes(graph: fx.Graph, stream: Dims) -> set[fx.Node]:
    found: set[fx.Node] = set()
    for node in graph.nodes:
        if node.target is operator.getitem:
            if node.args[0] in found:
                found.add(node)
        elif _is_tokenwise(node, stream):
            found.add(node)
    return found


def packable_nodes(graph: fx.Graph, hidden: fx.Node) -> set[fx.Node]:
    """The tokenwise nodes whose values on padding nothing relies on.

    The stream's padding is known to be ignored. But `hidden * mask` makes zeros there, on which a
    later sum does rely, so work that reads a side input, and what follows from it, is left out.
    """
    from_stream = descendants(graph, [hidden])
    streams = [dims(hidden), *((*dims(mask), None) for mask in filled_masks(graph))]
    return {node for stream in streams for node in _packable(graph, stream, from_stream)}


def filled_masks(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.meta.get(FILLED)]


def _packable(graph: fx.Graph, stream: Dims, from_stream: set[fx.Node]) -> set[fx.Node]:
    tokenwise = tokenwise_nodes(graph, stream)
    masked = {n for n in graph.nodes if holds_tokens(n, stream) and n not in from_stream}
    for node in graph.nodes:
        if node in tokenwise and not masked.isdisjoint(node.all_input_nodes):
            masked.add(node)
    return tokenwise - masked


def tokenwise_tail(graph: fx.Graph, stream: Dims) -> set[fx.Node]:
    """The tokenwise nodes that reach the result through tokenwise nodes alone."""
    tokenwise = tokenwise_nodes(graph, stream)
    tail = {graph.output_node()}
    for node in reversed(graph.nodes):
        if node in tokenwise and tail.issuperset(node.users):
            tail.add(node)
    return tail - {graph.output_node()}


def position_read(head: Piece) -> int | None:
    """The one position of the stream on which the head's result depends, if there is one."""
    stream = head.stream
    if stream.target != HIDDEN or len(dims(stream)) != 3:
        return None
    tokenwise = tokenwise_nodes(head.graph, dims(stream))
    reached, positions = {stream}, set()
    for node in head.graph.nodes:
        if reached.isdisjoint(node.all_input_nodes) or op_name(node) == "sym_size":
            continue
        if node in tokenwise:
            reached.add(node)
        elif op_name(node) == "select" and node.args[1] in (1, -2):
            positions.add(node.args[2])
        else:
            return None
    position = positions.pop() if len(positions) == 1 else None
    return position if isinstance(position, int) else None


def _is_tokenwise(node: fx.Node, stream: Dims) -> bool:
    name = op_name(node)
    tensors = list(filter(is_tensor, node.all_input_nodes))
    others = [tensor for tensor in tensors if not holds_tokens(tensor, stream)]
    if not name or len(others) == len(tensors):
        return False
    if name in ("linear", "matmul"):
        return others == tensors[1:] and len(dims(tensors[-1])) <= 2 and len(dims(node)) == 3
    if any(size != 1 for other in others for size in dims(other)[:-1]) or len(dims(node)) > 3:
        return False  # An operand differs from token to token, as a position table does.
    given = arguments(node)
    if name in ("layer_norm", "rms_norm"):
        return len(given["normalized_shape"]) == 1
    if name in _ALONG_ONE_AXIS:
        return given["dim"] in (2, -1)
    if name in _REDUCTIONS:
        return bool(given.get("keepdim")) and given.get("dim") in ([2], [-1])
    tags = node.target.tags  # type: ignore[union-attr]
    return name in _POINTWISE_WITHOUT_TAG or torch.Tag.pointwise in tags
