"""A rewrite of linear maps that every engine gains by."""

from __future__ import annotations

from torch import fx

from depthc.compiler.graphs import arguments, aten, dims, emit, op_name


def collapse_linears(graph: fx.Graph, node: fx.Node) -> None:
    """One score from a linear map of a linear map, as a SemanticGate has, is one dot product."""
    outer = arguments(node)
    if dims(node)[-1] != 1 or op_name(outer["input"]) != "linear":
        return
    inner = arguments(outer["input"])
    if inner["bias"] is not None:
        weight = emit(graph, aten.matmul.default, outer["weight"], inner["weight"])
        bias = emit(graph, aten.linear.default, inner["bias"], outer["weight"], outer["bias"])
        node.args, node.kwargs = (inner["input"], weight, bias), {}
