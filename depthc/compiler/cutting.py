"""Cuts a traced graph into pieces: the embedding, the blocks, any bridges, and the head."""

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


@dataclass(frozen=True)
class Section:
    """A stack, and the piece that leads to it: the embedding, or a bridge from the one before."""

    lead: Piece  # Gives the stream, then each side input that it makes.
    row_axes: dict[str, int | None]  # For each of those; None when all rows share it.
    blocks: list[Piece]


def cut_model(trace: Trace, stacks: Sequence[Stack]) -> tuple[list[Section], Piece]:
    """The sections and the head.

    Whatever a block reads besides the stream and its weights becomes a side input. The first lead
    that can compute it does so, once, even where the model computed it inside a block.
    """
    batch, constants = dims(trace.inputs[0])[0], constant_nodes(trace.graph)
    owners = _owners(trace.graph, stacks)
    sides: dict[fx.Node, str] = {}

    def maker(node: fx.Node) -> int:
        return max((n for n, s in enumerate(stacks, 1) if node in s.carried), default=0)

    def piece(entry: fx.Node, ends: Sequence[fx.Node], is_own: Callable[[fx.Node], bool]) -> Piece:
        def side_name(node: fx.Node) -> str | None:
            if node in constants or is_own(node) or not _splits_by_row(node, batch):
                return None
            return sides.setdefault(node, f"side_{len(sides)}")

        return cut(trace, {entry: HIDDEN}, ends, side_name)

    def after(entry: fx.Node, ends: Sequence[fx.Node], owner: fx.Node) -> Piece:
        return piece(entry, ends, lambda node: owners.get(node) is owner)

    blocks = [[after(a, [b], b) for a, b in itertools.pairwise(s.boundaries)] for s in stacks]
    head = after(stacks[-1].boundaries[-1], results(trace.graph), trace.graph.output_node())
    sections = []
    for number in reversed(range(len(stacks))):  # A later lead may ask an earlier one for more.
        made = [node for node in sides if maker(node) == number]
        ends = [stacks[number].boundaries[0], *made]
        if number:
            lead = piece(stacks[number - 1].boundaries[-1], ends, lambda n: maker(n) == number)  # noqa: B023
        else:
            lead = cut(trace, {node: f"input_{i}" for i, node in enumerate(trace.inputs)}, ends)
        axes = {sides[n]: dims(n).index(batch) if batch in dims(n) else None for n in made}
        sections.append(Section(lead, axes, blocks[number]))
    return sections[::-1], head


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


def _owners(graph: fx.Graph, stacks: Sequence[Stack]) -> dict[fx.Node, fx.Node | None]:
    """For each node, the end of the one block that computes it, or the output for the head."""
    ends = [(end, stack) for stack in stacks for end in stack.boundaries[1:]]
    ends.append((graph.output_node(), stacks[-1]))
    owners: dict[fx.Node, fx.Node | None] = {}
    for node in reversed(graph.nodes):
        end, stack = ends[bisect.bisect_left(ends, node, key=lambda pair: pair[0])]
        users = {owners[user] for user in node.users if op_name(user) != "sym_size"}
        private = node in stack.carried or node.op == "output" or users == {end}
        is_before = end is stack.boundaries[1] and node <= stack.boundaries[0]
        owners[node] = end if private and node.op != "placeholder" and not is_before else None
    return owners


def _splits_by_row(node: fx.Node, batch: object) -> bool:
    """Whether rows can be picked out of the value. One shaped [batch * heads, ...] cannot."""
    with_batch = [size for size in dims(node) if batch in symbols(size)]
    return is_tensor(node) and with_batch in ([], [batch])
