"""Rewrites a piece's graph to use fused kernels.

This happens before the piece is placed in a branch, where ONNX Runtime's own fusions would lack
the shapes that they need. SkipLayerNormalization is left out on purpose: on a CPU it takes three
times as long as the Add and LayerNormalization that it replaces.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import fx

from depthc.backends.onnx import kernels
from depthc.backends.onnx.pack import LAYOUT, pack, packed_attention, unpack
from depthc.compiler.graphs import (
    arguments,
    aten,
    constant_nodes,
    dims,
    emit,
    op_name,
    placeholders,
    replace_node,
)


def fuse(graph: fx.Graph) -> None:
    constants = constant_nodes(graph)
    for node in list(graph.nodes):
        if node not in constants and op_name(node) in _FUSIONS:
            with graph.inserting_before(node):
                _FUSIONS[op_name(node)](graph, node)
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
    operands = [given[name] for name in ("query", "key", "value")]
    if any(len(dims(operand)) != 4 for operand in operands):
        return
    mask, pairs = given["attn_mask"], (dims(operands[0])[2], dims(operands[1])[2])
    attributes: dict[str, Any] = {"is_causal": int(given["is_causal"])}
    if given["scale"] is not None:
        attributes["scale"] = float(given["scale"])
    unsplit, joined = [_before_split(operand) for operand in operands], _after_join(node)
    if joined is not None and all(unsplit):
        attributes |= {"q_num_heads": dims(operands[0])[1], "kv_num_heads": dims(operands[1])[1]}
        operands, node = unsplit, joined
    if mask is not None and dims(mask)[-2:] != pairs:
        mask = graph.call_function(kernels.full_mask, (mask, *operands[:2]))
    reader, *other_readers = node.users
    if reader.target is pack and not other_readers and all(o.target is unpack for o in operands):
        layout = [source for source in placeholders(graph) if source.target in LAYOUT]
        args = (*layout, *(operand.args[0] for operand in operands), mask)
        replace_node(reader, graph.call_function(packed_attention, args, attributes))
    else:
        replace_node(node, graph.call_function(kernels.attention, (*operands, mask), attributes))


def _swaps_heads_and_tokens(node: fx.Node) -> bool:
    if op_name(node) == "transpose":
        return node.args[1:] in ((1, 2), (2, 1), (-3, -2), (-2, -3))
    return op_name(node) == "permute" and node.args[1] == [0, 2, 1, 3]


def _regroups_features(node: fx.Node) -> bool:
    """A reshape between [rows, tokens, features] and [rows, tokens, heads, size]."""
    if op_name(node) not in ("reshape", "flatten", "unflatten"):
        return False
    before, after = dims(node.all_input_nodes[0]), dims(node)
    return {len(before), len(after)} == {3, 4} and before[:2] == after[:2]


def _before_split(heads: fx.Node) -> fx.Node | None:
    if _swaps_heads_and_tokens(heads) and _regroups_features(split := heads.all_input_nodes[0]):
        return split.all_input_nodes[0]
    return None


def _after_join(heads: fx.Node) -> fx.Node | None:
    for matches in (_swaps_heads_and_tokens, _regroups_features):
        users = list(heads.users)
        if len(users) != 1 or not matches(users[0]):
            return None
        heads = users[0]
    return heads


_FUSIONS: dict[str, Callable[[fx.Graph, fx.Node], None]] = {
    "linear": _split_linear,
    "addmm": _split_addmm,
    "gelu": _fuse_gelu,
    "scaled_dot_product_attention": _fuse_attention,
}
