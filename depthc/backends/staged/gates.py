"""Makes one piece of several gates that read the same stream."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

from torch import Tensor, fx

from depthc.backends.linears import collapse_linears
from depthc.compiler.graphs import arguments, aten, constant_nodes, dims, emit, op_name, results
from depthc.compiler.piece import Piece


def gate_width(gate: Piece) -> int:
    return (*dims(results(gate.graph)[0]), 1)[1]


def merged(gates: tuple[Piece, ...]) -> Piece:
    """It gives their scores side by side. Work that they share, such as pooling, is done once."""
    graph, weights, known = fx.Graph(), dict[str, Tensor](), dict[Hashable, fx.Node]()
    columns = []
    for number, gate in enumerate(gates):
        own, copies = gate.copy_graph(), dict[fx.Node, fx.Node]()
        for node in [node for node in own.nodes if op_name(node) == "linear"]:
            with own.inserting_before(node):
                collapse_linears(own, node)
        for node in list(own.nodes)[:-1]:
            if node.op == "get_attr":
                weights[name := f"gate{number}.{node.target}"] = gate.weights[str(node.target)]
                node.target = name
            key = node.target, repr(fx.map_arg((node.args, node.kwargs), copies.__getitem__))
            if key not in known:
                known[key] = graph.node_copy(node, copies.__getitem__)
            copies[node] = known[key]
        columns.append(_as_columns(graph, copies[results(own)[0]]))
    graph.output((_side_by_side(graph, columns),))
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    return Piece(weights, graph)


def _as_columns(graph: fx.Graph, scores: fx.Node) -> fx.Node:
    if op_name(scores) == "squeeze" and len(dims(scores.all_input_nodes[0])) == 2:
        return scores.all_input_nodes[0]
    return scores if len(dims(scores)) == 2 else emit(graph, aten.unsqueeze.default, scores, 1)


def _side_by_side(graph: fx.Graph, columns: list[fx.Node]) -> fx.Node:
    """The gates come from different traces, whose fake tensors cannot be mixed to find a shape."""
    if len(columns) == 1:
        return columns[0]
    width, constants = sum(dims(column)[1] for column in columns), constant_nodes(graph)

    def shaped(like: fx.Node, shape: Any, target: Any, *args: Any) -> fx.Node:
        node = graph.call_function(target, args)
        node.meta["val"] = like.meta["val"].new_empty(shape)
        return node

    result = functools.partial(shaped, columns[0], (columns[0].meta["val"].shape[0], width))
    maps = [arguments(column) for column in columns if op_name(column) == "linear"]
    maps = [
        m for m in maps if m["input"] is maps[0]["input"] and {m["weight"], m["bias"]} <= constants
    ]
    if len(maps) < len(columns):
        return result(aten.cat.default, columns, 1)
    weight, bias = (
        shaped(columns[0], (width, *dims(maps[0][n])[1:]), aten.cat.default, [m[n] for m in maps])
        for n in ("weight", "bias")
    )
    return result(aten.linear.default, maps[0]["input"], weight, bias)
