"""torch.export, reduced to what we need: a clean functional graph, its weights and its limits."""

from __future__ import annotations

import contextlib
import functools
import io
import logging
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn
from torch.export import Dim, ExportedProgram

from depthc.compiler.graphs import (
    arguments,
    aten,
    dims,
    emit,
    is_tensor,
    op_name,
    placeholders,
    value,
)

_COPIES = {"alias", "clone", "contiguous", "detach", "lift_fresh_copy"}
_IDLE_AT_EQUAL_SHAPE = {"expand", "reshape", "slice", "to", "_to_copy", "type_as"}
_WIDENED = re.compile(r"parametrizations\.(\w+)\.original$")  # See precision.py.


@dataclass(frozen=True)
class Trace:
    graph: fx.Graph
    inputs: list[fx.Node]
    weights: dict[str, torch.Tensor]  # By their paths in the module, as get_attr nodes name them.
    ranges: Mapping[Any, Any]  # the sizes that each symbol may take


def trace(
    module: nn.Module,
    inputs: Sequence[torch.Tensor],
    free_axes: Sequence[Sequence[int]],
    batched: bool = True,
) -> Trace:
    """Export a module. `free_axes` vary where it lets them. If `batched`, every first axis must."""
    batch = {0: Dim.DYNAMIC} if batched else {}
    shapes = tuple(batch | dict.fromkeys(axes, Dim.AUTO) for axes in free_axes)
    with evaluating(module), torch.no_grad(), quiet():
        exported = torch.export.export(module, tuple(inputs), dynamic_shapes=(shapes,))
        if any(map(_has_effects, exported.graph.nodes)):
            # This takes as long as the export, so only graphs that need it pay.
            exported = exported.run_decompositions({})
    exported.graph.owning_module = None  # From here on the graph stands alone.
    weights = _unlift_weights(exported)
    _simplify(exported.graph)
    return Trace(exported.graph, placeholders(exported.graph), weights, exported.range_constraints)


@contextlib.contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Eval mode for a while, without nn.Transformer's fused path, which ONNX cannot express."""
    modes = {part: part.training for part in module.modules()}
    fast_path = torch.backends.mha.get_fastpath_enabled()
    module.eval()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        for part, training in modes.items():
            part.training = training


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hold back what torch's exporters print: on failure that includes the whole graph."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)


def memory_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Equal for tensors that are one weight."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _has_effects(node: fx.Node) -> bool:
    """In-place ops and grad-mode regions, which would not survive the graph being cut up."""
    if isinstance(node.target, torch._ops.OpOverload):
        return bool(node.target._schema.is_mutable)
    return isinstance(node.target, torch._ops.HigherOrderOperator)


def _unlift_weights(exported: ExportedProgram) -> dict[str, torch.Tensor]:
    """Turn weight placeholders into get_attr nodes.

    The weights share the module's memory but are new objects, so moving them to a device leaves
    the module alone.
    """
    stored: dict[str, Any] = {**exported.state_dict, **exported.constants}
    own: dict[tuple[Any, ...], torch.Tensor] = {}
    weights = {}
    specs = exported.graph_signature.input_specs
    for node, spec in zip(placeholders(exported.graph), specs, strict=True):
        if spec.target is not None:
            tensor = stored[spec.target]
            copy = nn.Parameter(tensor.detach(), requires_grad=tensor.requires_grad)
            path = _WIDENED.sub(r"\1", spec.target)
            weights[path] = own.setdefault(memory_of(tensor), copy)
            with exported.graph.inserting_after(node):
                read = exported.graph.create_node("get_attr", path, name=node.name)
            node.replace_all_uses_with(read, propagate_meta=True)
            exported.graph.erase_node(node)
    return weights


def _simplify(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if op_name(node) in ("view", "_unsafe_view") and node.target != aten.view.dtype:
            node.target = aten.reshape.default  # A view may fail once `contiguous` is gone.
        if op_name(node).startswith(("_assert", "sym_constrain")):
            graph.erase_node(node)
        elif _is_identity(node):
            node.replace_all_uses_with(node.args[0])
        elif op_name(node) == "reshape" and op_name(node.args[0]) == "addmm":
            _as_linear(graph, node)
        elif op_name(node) == "select" and node.args[1:] == (1, -1):
            _as_last_marked(graph, node)
    for node in reversed(graph.nodes):
        if node.op in ("call_function", "get_attr") and not node.users:
            graph.erase_node(node)


def _as_linear(graph: fx.Graph, unflattened: fx.Node) -> None:
    """GPT-2 flattens the tokens around each product, which hides that it treats them apart."""
    product = unflattened.all_input_nodes[0]
    bias, flat, weight = (arguments(product)[name] for name in ("self", "mat1", "mat2"))
    source = flat.all_input_nodes[0] if op_name(flat) == "reshape" else flat
    if product.kwargs or len(dims(bias)) != 1 or dims(source)[:-1] != dims(unflattened)[:-1]:
        return
    with graph.inserting_before(unflattened):
        transposed = emit(graph, aten.t.default, weight)
    transposed.meta = unflattened.meta | transposed.meta
    unflattened.target, unflattened.args = aten.linear.default, (source, transposed, bias)


def _as_last_marked(graph: fx.Graph, last: fx.Node) -> None:
    """BART's head takes `x[marks].view(rows, -1, width)[:, -1]`, which mixes up the rows unless
    all have as many marks. A product picks each row's last mark on its own."""
    grouped = last.all_input_nodes[0]
    picked = grouped.all_input_nodes[0] if op_name(grouped) == "reshape" else grouped
    if picked is grouped or op_name(picked) != "index" or len(picked.all_input_nodes) != 2:
        return
    x, marks = picked.all_input_nodes
    if value(marks).dtype != torch.bool or dims(marks) != dims(x)[:2] or dims(last) != dims(x)[::2]:
        return
    with graph.inserting_before(last):
        add = functools.partial(emit, graph)
        marks = add(aten._to_copy.default, marks, dtype=value(x).dtype)
        is_end = add(
            aten.eq.Tensor,
            add(aten.cumsum.default, marks, 1),
            add(aten.sum.dim_IntList, marks, [1], True),
        )
        weights = add(aten.unsqueeze.default, add(aten.mul.Tensor, marks, is_end), 1)
        last.target, last.args = aten.squeeze.dim, (add(aten.matmul.default, weights, x), 1)


def _is_identity(node: fx.Node) -> bool:
    name = op_name(node)
    if name == "dropout":
        return not arguments(node)["train"]
    if name in _IDLE_AT_EQUAL_SHAPE and is_tensor(node):
        source = node.all_input_nodes[0]
        return dims(source) == dims(node) and value(source).dtype == value(node).dtype
    return name in _COPIES
