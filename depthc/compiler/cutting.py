"""Cuts a traced graph into pieces: the embedding, one piece a block, and the head."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import fx

from depthc.compiler.graphs import (
    aten,
    constant_nodes,
    dims,
    expression,
    is_tensor,
    op_name,
    results,
    symbols,
    value,
)
from depthc.compiler.piece import HIDDEN, Piece
from depthc.compiler.stacks import Stack
from depthc.compiler.tracing import Trace

_EMBEDDING = -1


@dataclass(frozen=True)
class Pieces:
    embedding: Piece  # Gives the stream, then each side input.
    blocks: list[Piece]
    head: Piece
    row_axes: dict[str, int | None]  # For each side input; None when all rows share it.


def cut_model(trace: Trace, stack: Stack) -> Pieces:
    """Whatever a block reads besides the stream and its weights becomes a side input.

    The embedding computes those once, even where the model computed them inside a block.
    """
    batch = dims(trace.inputs[0])[0]
    owners = _owners(trace.graph, stack)
    constants = constant_nodes(trace.graph)
    sides: dict[fx.Node, str] = {}

    def piece(index: int, entry: fx.Node, ends: Sequence[fx.Node]) -> Piece:
        def side_name(node: fx.Node) -> str | None:
            if node in constants or owners.get(node) == index or not _splits_by_row(node, batch):
                return None
            return sides.setdefault(node, f"side_{len(sides)}")

        return cut(trace, {entry: HIDDEN}, ends, side_name)

    spans = enumerate(itertools.pairwise(stack.boundaries))
    blocks = [piece(index, entry, [end]) for index, (entry, end) in spans]
    head = piece(len(blocks), stack.boundaries[-1], results(trace.graph))
    inputs = {node: f"input_{index}" for index, node in enumerate(trace.inputs)}
    embedding = cut(trace, inputs, [stack.boundaries[0], *sides])
    row_axes = {
        name: dims(node).index(batch) if batch in dims(node) else None
        for node, name in sides.items()
    }
    return Pieces(embedding, blocks, head, row_axes)


def cut(
    trace: Trace,
    inputs: Mapping[fx.Node, str],
    ends: Sequence[fx.Node],
    side_name: Callable[[fx.Node], str | None] = lambda node: None,
) -> Piece:
    """Copy what `ends` need, back to `inputs` and to the nodes that `side_name` names.

    Sizes are read from the piece's own inputs, so that it still works once rows have left.
    """
    sizes = {size: (node, axis) for node in inputs for axis, size in enumerate(dims(node))}
    names = dict(inputs)
    needed: set[fx.Node] = set()
    pending = list(ends)
    while pending:
        node = pending.pop()
        if node in needed or node in names:
            continue
        if (name := side_name(node)) is not None:
            names[node] = name
            continue
        needed.add(node)
        if op_name(node) != "sym_size" or expression(value(node)) not in sizes:
            pending += node.all_input_nodes

    graph = fx.Graph()
    copies = {node: graph.placeholder(name) for node, name in names.items()}
    for node in sorted(needed):
        if op_name(node) == "sym_size" and expression(value(node)) in sizes:
            source, axis = sizes[expression(value(node))]
            copies[node] = graph.call_function(aten.sym_size.int, (copies[source], axis))
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    for node, copy in copies.items():
        copy.meta = {"val": value(node)}
    graph.output(tuple(copies[end] for end in ends))
    return Piece(trace.weights, graph)


def cut_piece(owner: Piece, inputs: Mapping[fx.Node, str], ends: Sequence[fx.Node]) -> Piece:
    """Part of a piece's graph, or of a copy of it. The side inputs that it needs stay inputs."""

    def side_name(node: fx.Node) -> str | None:
        return str(node.target) if node.op == "placeholder" else None

    return cut(Trace(ends[0].graph, [], owner.weights, {}), inputs, ends, side_name)


def _owners(graph: fx.Graph, stack: Stack) -> dict[fx.Node, int]:
    """The one piece that computes each node: a block's index, the next index for the head."""
    owners: dict[fx.Node, int] = {}
    for node in reversed(graph.nodes):
        place = bisect.bisect_left(stack.boundaries, node) - 1
        users = {owners[user] for user in node.users if op_name(user) != "sym_size"}
        private = node in stack.carried or node.op == "output" or users == {place}
        owners[node] = place if private and node.op != "placeholder" else _EMBEDDING
    return owners


def _splits_by_row(node: fx.Node, batch: object) -> bool:
    """Whether rows can be picked out of the value. One shaped [batch * heads, ...] cannot."""
    with_batch = [size for size in dims(node) if batch in symbols(size)]
    return is_tensor(node) and with_batch in ([], [batch])
