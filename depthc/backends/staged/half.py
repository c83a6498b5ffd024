"""Writes fp16 into a piece. The cases:

1. Products with weights, and attention, run in fp16.
2. Sums, powers and anything that names a type or a huge number run in fp32, as they could overflow.
3. Any other op runs in fp16 if all that it reads is, besides weights.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from depthc.compiler import ops
from depthc.compiler.graphs import aten, constant_nodes, emit, op_name, placeholders, value
from depthc.compiler.piece import Piece
from depthc.compiler.program import Program

_WITH_WEIGHTS = {"linear", "addmm", "embedding", "conv1d", "conv2d"}
# Not in the embedding, where such a product makes the angles for positions.
_BETWEEN_TOKENS = {"matmul", "bmm", "scaled_dot_product_attention"}
_WIDE = {"pow", "square", "sum", "mean", "cumsum", "exp", "log", "rsqrt", "reciprocal", "var"}
_WIDE |= {"linalg_vector_norm", "to", "_to_copy", "type_as"}

_LARGEST = 6e4
_SMALLEST = 1e-7
_ROOMY_STREAM = 1000


@torch.no_grad()
def stream_dtype(program: Program) -> torch.dtype:
    """fp32 for a stream whose values grow large, as a language model's do."""
    if program.origin.generates:
        return torch.float32
    state, largest = program.embed(program.origin.example), 0.0
    for op in program.body:
        for part in getattr(op, "body", [] if isinstance(op, ops.Control) else [op]):
            state = part(state)
            largest = max(largest, float(state.hidden.abs().max()))
    return torch.float16 if largest < _ROOMY_STREAM else torch.float32


def in_half(piece: Piece, dtypes: Sequence[torch.dtype], embeds: bool) -> Piece:
    """For inputs of those types."""
    graph = piece.copy_graph()
    constants, casts = constant_nodes(graph), dict[tuple[fx.Node, torch.dtype], fx.Node]()
    products = _WITH_WEIGHTS if embeds else _WITH_WEIGHTS | _BETWEEN_TOKENS
    for node, dtype in zip(placeholders(graph), dtypes, strict=True):
        _retype(node, dtype)

    def cast(source: fx.Node, dtype: torch.dtype, is_mask: bool) -> fx.Node:
        if (source, dtype) not in casts:
            fits = emit(graph, aten.clamp.default, source, -_LARGEST / 2) if is_mask else source
            casts[source, dtype] = emit(graph, aten._to_copy.default, fits, dtype=dtype)
        return casts[source, dtype]

    for node in [n for n in graph.nodes if n.op == "call_function" and n not in constants]:
        floats = [source for source in node.all_input_nodes if _float_type(source)]
        if op_name(node) == "sym_size" or not floats:
            continue
        if node.target is operator.getitem:
            node.meta["val"] = value(floats[0])[node.args[1]]
            continue
        follows = {_float_type(s) for s in floats if s not in constants} == {torch.float16}
        narrow = op_name(node) in products or (follows and not _needs_range(node, constants))
        dtype = torch.float16 if narrow else torch.float32
        with graph.inserting_before(node):
            for source in (source for source in floats if _float_type(source) != dtype):
                is_mask = "attention" in op_name(node) and source not in node.args[:3]
                node.replace_input_with(source, cast(source, dtype, is_mask and narrow))
        _retype(node, dtype)
    return Piece(piece, graph)


def _needs_range(node: fx.Node, constants: set[fx.Node]) -> bool:
    leaves: Any = pytree.tree_leaves((node.args, node.kwargs))
    if op_name(node) == "layer_norm":  # Its kernel sums in fp32.
        return False
    numbers = [abs(leaf) for leaf in leaves if isinstance(leaf, float)]
    extreme = any(n > _LARGEST or 0 < n < _SMALLEST for n in numbers)
    # A lone number that was made a tensor is usually a mask's "minus infinity".
    lone = any(
        s in constants and _float_type(s) and not value(s).ndim for s in node.all_input_nodes
    )
    names_type = any(isinstance(leaf, torch.dtype) for leaf in leaves)
    return (
        op_name(node) in _WIDE or op_name(node).startswith("new_") or extreme or lone or names_type
    )


def _float_type(node: fx.Node) -> torch.dtype | None:
    tensors = [leaf for leaf in pytree.tree_leaves(value(node)) if isinstance(leaf, Tensor)]
    return next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), None)


def _retype(node: fx.Node, dtype: torch.dtype) -> None:
    def retyped(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    node.meta["val"] = pytree.tree_map_only(Tensor, retyped, value(node))
