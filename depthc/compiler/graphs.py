"""Questions asked of ATen graphs whose nodes carry symbolic shapes, and ways to add to them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx

aten = torch.ops.aten

# An int for a fixed size, a sympy expression for one that varies.
Dims = tuple[Any, ...]

# (rows sorted by expert, [experts, inputs, outputs], where each expert's rows end)
EXPERT_PRODUCTS = ("_grouped_mm", "grouped_mm_fallback")


def value(node: fx.Node) -> Any:
    """The fake tensor or symbolic number that stands for the node's result."""
    return node.meta.get("val")


def is_tensor(node: object) -> bool:
    return isinstance(node, fx.Node) and isinstance(value(node), torch.Tensor)


def expression(size: int | torch.SymInt) -> Any:
    if isinstance(size, int):
        return size
    return int(size.node.expr) if size.node.expr.is_number else size.node.expr


def dims(node: fx.Node) -> Dims:
    """The node's shape, in a form that compares without adding guards; () for a non-tensor."""
    return tuple(map(expression, value(node).shape)) if is_tensor(node) else ()


def symbols(size: Any) -> set[Any]:
    return set() if isinstance(size, int) else size.free_symbols


def example_shape(node: fx.Node) -> tuple[int, ...]:
    """The shape that the node had on the example inputs."""
    return tuple(map(example_size, value(node).shape))


def example_size(size: int | torch.SymInt) -> int:
    """Export keeps no example of a size that comes from a tensor's values, so that counts as 2."""
    return size if isinstance(size, int) else size.node.hint or 2


def op_name(node: object) -> str:
    """An ATen node's operator without its overload, such as "linear"; "" for anything else."""
    target = getattr(node, "target", None)
    return target.overloadpacket.__name__ if isinstance(target, torch._ops.OpOverload) else ""


def arguments(node: fx.Node) -> dict[str, Any]:
    """An ATen node's arguments by their names in its schema, defaults included."""
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    found = {argument.name: argument.default_value for argument in schema}
    found.update(zip(found, node.args, strict=False))
    return {**found, **node.kwargs}


def placeholders(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "placeholder"]


def results(graph: fx.Graph) -> list[fx.Node]:
    return list(graph.output_node().args[0])  # type: ignore[arg-type]


def descendants(graph: fx.Graph, sources: Iterable[fx.Node]) -> set[fx.Node]:
    """The sources, and every node that depends on their contents and not just their sizes."""
    found = set(sources)
    for node in graph.nodes:
        if op_name(node) != "sym_size" and not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def constant_nodes(graph: fx.Graph) -> set[fx.Node]:
    """The weights, and every node computed from them alone."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        if node.op not in ("placeholder", "output") and found.issuperset(node.all_input_nodes):
            found.add(node)
    return found


def emit(graph: fx.Graph, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
    """Add a call, and work out its symbolic shape."""
    node = graph.call_function(target, args, kwargs)
    fake_args, fake_kwargs = fx.map_arg((args, kwargs), value)
    node.meta["val"] = target(*fake_args, **fake_kwargs)
    return node


def replace_node(node: fx.Node, replacement: fx.Node) -> None:
    """The replacement takes over the node's readers and its shape."""
    replacement.meta["val"] = value(node)
    node.replace_all_uses_with(replacement)
    node.graph.erase_node(node)


def all_real(graph: fx.Graph, stream: fx.Node) -> fx.Node:
    """Add the mask of a stream that has no padding."""
    sizes = [emit(graph, aten.sym_size.int, stream, axis) for axis in (0, 1)]
    return emit(graph, aten.new_ones.default, stream, sizes, dtype=torch.bool)
