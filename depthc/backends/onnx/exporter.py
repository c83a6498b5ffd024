"""Lowers a single node through torch's own ONNX exporter, which knows the rarer ops."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import onnx_ir as ir
import torch
from torch import fx, nn
from torch.export import Dim

from depthc.backends.onnx.scope import OPSET, Scope
from depthc.compiler.graphs import dims, example_shape, example_size, is_tensor, value
from depthc.compiler.tracing import quiet
from depthc.errors import BackendError, summary_of

# Equal nodes in different blocks are exported once. The graphs hold no weights.
_exported: dict[Hashable, ir.Graph] = {}


def export_node(scope: Scope, node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
    sources = node.all_input_nodes
    graph = fx.Graph()
    copies = {source: graph.placeholder(f"x{index}") for index, source in enumerate(sources)}
    args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
    graph.output(graph.create_node(node.op, node.target, args, kwargs, "result"))
    key = (str(graph), *map(_type_of, sources))
    if key not in _exported:
        _exported[key] = _export(graph, node)

    inputs = [
        values[source] if is_tensor(source) else scope.op("Squeeze", values[source])
        for source in sources
    ]
    outputs = scope.stamp(_exported[key], inputs)
    return outputs if isinstance(value(node), list | tuple) else outputs[0]


def _type_of(node: fx.Node) -> Hashable:
    sizes = tuple(size if isinstance(size, int) else None for size in dims(node))
    return (value(node).dtype, sizes) if is_tensor(node) else None


def _example(node: fx.Node) -> tuple[Any, Any]:
    """A stand-in for the node's value, and which of its sizes vary."""
    if not is_tensor(node):
        return example_size(value(node)), Dim.DYNAMIC
    free = {axis: Dim.DYNAMIC for axis, size in enumerate(dims(node)) if not isinstance(size, int)}
    return torch.empty(example_shape(node), dtype=value(node).dtype), free


def _export(graph: fx.Graph, node: fx.Node) -> ir.Graph:
    try:
        examples, shapes = zip(*map(_example, node.all_input_nodes), strict=True)
        with quiet(), torch.no_grad():
            module = fx.GraphModule(nn.Module(), graph).eval()
            exported = torch.export.export(module, examples, dynamic_shapes=shapes)
            program = torch.onnx.export(exported, opset_version=OPSET, verbose=False)
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise BackendError(
            f"Cannot lower {node.target} to ONNX ({summary_of(cause)}). target='torch' runs it."
        ) from error
    assert program is not None
    return program.model.graph
