"""Rewrites a piece's graph to use fused kernels.

This happens before the piece is placed in a branch, where ONNX Runtime's own fusions would lack
the shapes that they need. SkipLayerNormalization is left out on purpose: on a CPU it takes three
times as long as the Add and LayerNormalization that it replaces.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Mapping
from typing import Any

from torch import fx

from depthc.backends.linears import collapse_linears
from depthc.backends.onnx import kernels
from depthc.backends.onnx.pack import LAYOUT, pack, packed_attention, unpack
from depthc.compiler.graphs import (
    EXPERT_PRODUCTS,
    arguments,
    aten,
    constant_nodes,
    dims,
    emit,
    op_name,
    placeholders,
    replace_node,
)
from depthc.compiler.patterns import after_join, before_split, operands


def fuse(graph: fx.Graph, fusions: Fusions) -> None:
    for rewrites in ({"linear": collapse_linears}, fusions):
        constants = constant_nodes(graph)
        for node in list(graph.nodes):
            if node not in constants and op_name(node) in rewrites:
                with graph.inserting_before(node):
                    rewrites[op_name(node)](graph, node)
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))


def _split_linear(graph: fx.Graph, node: fx.Node) -> None:
    """The weight is stored transposed, and the bias is left for the next kernel to absorb."""
    given = arguments(node)
    transposed = emit(graph, aten.t.default, given["weight"])
    _product_plus_bias(graph, node, given["input"], transposed, given["bias"])


def _split_addmm(graph: fx.Graph, node: fx.Node) -> None:
    given = arguments(node)
    if given["alpha"] == given["beta"] == 1 and len(dims(given["self"])) == 1:
        _product_plus_bias(graph, node, given["mat1"], given["mat2"], given["self"])


def _product_plus_bias(
    graph: fx.Graph, node: fx.Node, x: fx.Node, weight: fx.Node, bias: fx.Node | None
) -> None:
    result = graph.call_function(aten.matmul.default, (x, weight))
    if bias is not None:
        result = graph.call_function(kernels.add_bias, (result, bias))
    replace_node(node, result)


def _is_private_bias(node: Any) -> bool:
    return getattr(node, "target", None) is kernels.add_bias and len(node.users) == 1


def _fuse_gelu(graph: fx.Graph, node: fx.Node) -> None:
    given = arguments(node)
    if _is_private_bias(given["self"]):
        args = (*given["self"].args, given["approximate"])
        replace_node(node, graph.call_function(kernels.bias_gelu, args))


def _fuse_attention(graph: fx.Graph, node: fx.Node) -> None:
    """One kernel, which also takes over splitting and joining the heads where the model does."""
    given = arguments(node)
    tensors = [given[name] for name in ("query", "key", "value")]
    if any(len(dims(tensor)) != 4 for tensor in tensors):
        return
    mask, pairs = given["attn_mask"], (dims(tensors[0])[2], dims(tensors[1])[2])
    attributes: dict[str, Any] = {"is_causal": int(given["is_causal"])}
    if given["scale"] is not None:
        attributes["scale"] = float(given["scale"])
    unsplit, joined = [before_split(tensor) for tensor in tensors], after_join(node)
    if joined is not None and all(unsplit):
        attributes |= {"q_num_heads": dims(tensors[0])[1], "kv_num_heads": dims(tensors[1])[1]}
        tensors, node = unsplit, joined
    if mask is not None and dims(mask)[-2:] != pairs:
        mask = graph.call_function(kernels.full_mask, (mask, *tensors[:2]))
    reader, *other_readers = node.users
    if reader.target is pack and not other_readers and all(o.target is unpack for o in tensors):
        one_row = next(source for source in placeholders(graph) if source.target == LAYOUT[2])
        packed, slots = zip(*(tensor.args for tensor in tensors), strict=True)
        args = (one_row, reader.args[1], slots, packed, mask)
        replace_node(reader, graph.call_function(packed_attention, args, attributes))
    else:
        replace_node(node, graph.call_function(kernels.attention, (*tensors, mask), attributes))


def _fuse_rms_norm(graph: fx.Graph, node: fx.Node) -> None:
    """`x * rsqrt(mean(x ** 2) + epsilon) * scale`, with the scale on either side."""
    for normed, scale in itertools.permutations(operands(node, "mul", 2)):
        x, inverse = operands(normed, "mul", 2)
        mean, epsilon = operands(operands(inverse, "rsqrt", 1)[0], "add", 2)
        squares, *along = operands(mean, "mean", 3)
        fits = along == [[-1], True] and operands(squares, "pow", 2) == (x, 2)
        if fits and isinstance(epsilon, float) and dims(scale) == dims(x)[-1:]:
            replace_node(node, graph.call_function(kernels.rms_norm, (x, scale, epsilon)))


def _split_experts(graph: fx.Graph, node: fx.Node) -> None:
    """Rows come sorted by expert. One that no row chose multiplies nothing, and reads no weight."""
    x, weights, ends = node.all_input_nodes[:3]
    count = dims(weights)[0]
    parts = graph.call_function(kernels.split_rows, (x, ends, count))
    products = []
    for expert in range(count):
        rows = graph.call_function(operator.getitem, (parts, expert))
        weight = emit(graph, aten.select.int, weights, 0, expert)
        products.append(graph.call_function(aten.matmul.default, (rows, weight)))
    replace_node(node, graph.call_function(kernels.join_rows, tuple(products)))


Fusions = Mapping[str, Callable[[fx.Graph, fx.Node], None]]

PLAIN_PRODUCTS: Fusions = {"linear": _split_linear, "addmm": _split_addmm}
FUSIONS: Fusions = {
    **PLAIN_PRODUCTS,
    "gelu": _fuse_gelu,
    "mul": _fuse_rms_norm,
    **dict.fromkeys(EXPERT_PRODUCTS, _split_experts),
    "scaled_dot_product_attention": _fuse_attention,
}
