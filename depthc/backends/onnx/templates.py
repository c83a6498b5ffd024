"""Exports a piece's graph to ONNX without its weights, once for all pieces that are alike.

Twelve BERT blocks are one template and twelve sets of constants, so compile time barely grows
with depth.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, fx, nn
from torch.export import Dim

from depthc.backends.onnx.kernels import OPSET
from depthc.compiler.graphs import constant_nodes, dims, example_shape, value
from depthc.compiler.tracing import quiet
from depthc.errors import BackendError, summary_of


@dataclass(frozen=True)
class Example:
    """What the exporter needs to know about an input."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    free_axes: tuple[int, ...] = ()

    @classmethod
    def of(cls, node: fx.Node) -> Example:
        if "example" in node.meta:
            return node.meta["example"]
        free = tuple(axis for axis, size in enumerate(dims(node)) if not isinstance(size, int))
        return cls(example_shape(node), value(node).dtype, free)


@dataclass(frozen=True)
class Instance:
    """A template, and what to bind to each of its inputs: a value's name, or a constant."""

    template: ir.Graph
    arguments: list[str | Tensor]


class Constants:
    """Computes what depends on weights alone. Equal computations give the same tensor object."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Any] = {}

    @torch.no_grad()
    def evaluate(self, node: fx.Node, owner: nn.Module) -> Any:
        if node.op == "get_attr":
            weight = getattr(owner, str(node.target))
            return self._known.setdefault(id(weight), weight)
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda n: self.evaluate(n, owner))
        key = (node.target, repr(fx.node.map_aggregate((args, kwargs), _identity)))
        if key not in self._known:
            self._known[key] = node.target(*args, **kwargs)  # type: ignore[operator]
        return self._known[key]


# By the text of the graph. Templates hold no weights, so they are small and safe to keep.
_exported: dict[Hashable, ir.Graph] = {}


def instantiate(graph: fx.Graph, owner: nn.Module, constants: Constants) -> Instance:
    """Split a graph, whose weights `owner` holds, into a template and its arguments."""
    constant = constant_nodes(graph)
    body = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    arguments: list[str | Tensor] = []
    examples: list[Example] = []
    for node in graph.nodes:
        if node.op == "placeholder" and node.users:
            arguments.append(str(node.target))
            examples.append(Example.of(node))
        elif node in constant and not constant.issuperset(node.users):
            tensor = constants.evaluate(node, owner)
            arguments.append(tensor)
            examples.append(Example(tuple(tensor.shape), tensor.dtype))
        else:
            continue
        copies[node] = body.placeholder(f"v{len(copies)}")
    for node in graph.nodes:
        if node.op != "placeholder" and node not in constant:
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = body.create_node(node.op, node.target, args, kwargs, f"v{len(copies)}")

    key = (str(body), *map(_without_free_sizes, examples))
    if key not in _exported:
        _exported[key] = _export(body, examples)
    return Instance(_exported[key], arguments)


def _identity(item: Any) -> Any:
    return ("tensor", id(item)) if isinstance(item, Tensor) else item


def _without_free_sizes(example: Example) -> Hashable:
    sizes = [None if axis in example.free_axes else n for axis, n in enumerate(example.shape)]
    return example.dtype, *sizes


def _export(body: fx.Graph, examples: list[Example]) -> ir.Graph:
    blanks = tuple(torch.empty(example.shape, dtype=example.dtype) for example in examples)
    shapes = tuple(dict.fromkeys(example.free_axes, Dim.DYNAMIC) for example in examples)
    try:
        with quiet(), torch.no_grad():
            module = fx.GraphModule(nn.Module(), body).eval()
            exported = torch.export.export(module, blanks, dynamic_shapes=shapes)
            program = torch.onnx.export(exported, opset_version=OPSET, verbose=False)
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise BackendError(
            f"it has no ONNX form ({summary_of(cause)}). target='torch' runs any model"
        ) from error
    assert program is not None
    return program.model.graph
