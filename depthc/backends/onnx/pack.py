"""Rewrites a piece so that its tokenwise work never touches padding.

The stream becomes [1, real tokens, features]. Values are spread back to [rows, length, features]
only for what mixes tokens, such as attention. Two index tensors do the moving:

    tokens [real tokens]    where each real token lies in the flattened padded batch
    slots [rows, length]    where each position lies in the packed stream; padding points at a
                            token of its own row, which the model's mask then hides
"""

from __future__ import annotations

from typing import Any

import onnx_ir as ir
from torch import fx

from depthc.backends.onnx.kernels import attention, kernel
from depthc.backends.onnx.scope import Scope
from depthc.compiler.graphs import dims, is_tensor, op_name, placeholders, results
from depthc.compiler.piece import HIDDEN, QUERIES, Piece
from depthc.compiler.tokenwise import holds_tokens, packable_nodes

# The inputs that a packed piece gains. `Rows` makes them.
LAYOUT = ("tokens", "slots", "one_full_row")


@kernel
def unpack(scope: Scope, packed: ir.Value, slots: ir.Value) -> ir.Value:
    return scope.op("Gather", scope.op("Squeeze", packed, [0]), slots)


@kernel
def pack(scope: Scope, padded: ir.Value, tokens: ir.Value) -> ir.Value:
    flat = scope.op("Unsqueeze", scope.op("Flatten", padded, axis=2), [0])
    return scope.op("Gather", flat, tokens, axis=1)


@kernel
def unpack_position(scope: Scope, packed: ir.Value, slots: ir.Value, position: int) -> ir.Value:
    return unpack(scope, packed, scope.op("Gather", slots, position, axis=1))


@kernel
def padded_size(scope: Scope, slots: ir.Value, axis: int) -> ir.Value:
    return scope.op("Shape", slots, start=axis, end=axis + 1)


@kernel
def packed_attention(
    scope: Scope,
    tokens: ir.Value,
    slots: ir.Value,
    one_row: ir.Value,
    *inputs: Any,
    **attributes: Any,
) -> ir.Value:
    """Attention from packed query, key and value, and a mask, to a packed result.

    One row without padding is laid out the same either way, so batch 1 moves nothing.
    """
    *operands, mask = inputs

    def spread_out(inner: Scope) -> list[ir.Value]:
        padded = [unpack(inner, operand, slots) for operand in operands]
        return [pack(inner, attention(inner, *padded, mask, **attributes), tokens)]

    def in_place(inner: Scope) -> list[ir.Value]:
        return [attention(inner, *inputs, **attributes)]

    return scope.if_(one_row, in_place, spread_out)[0]


def packed_graph(piece: Piece, *, gives_stream: bool) -> fx.Graph:
    """The piece's graph, taking a packed stream, and giving one if `gives_stream`."""
    packer = _Packer(piece)
    for node in piece.graph.nodes:
        if node.op not in ("placeholder", "output"):
            packer.add(node)
    layout = packer.packed if gives_stream else packer.padded
    packer.graph.output(tuple(map(layout, results(piece.graph))))
    return packer.graph


class _Packer:
    """Copies a graph, holding each value packed, padded or both, as its readers need."""

    def __init__(self, piece: Piece) -> None:
        self.graph = fx.Graph()
        self.stream = dims(piece.stream)
        self.packable = packable_nodes(piece.graph, piece.stream)
        self._padded = {node: self.graph.node_copy(node) for node in placeholders(piece.graph)}
        streams = [node for node in self._padded if node.target in (HIDDEN, QUERIES)]
        self._packed = {node: self._padded.pop(node) for node in streams}
        self.tokens, self.slots, _ = map(self.graph.placeholder, LAYOUT)

    def add(self, node: fx.Node) -> None:
        source: Any = node.args[0] if node.args else None
        only_packed = isinstance(source, fx.Node) and source not in self._padded
        if self._runs_packed(node):
            self._packed[node] = self.graph.node_copy(node, self._operand)
        elif only_packed and op_name(node) == "sym_size" and node.args[1] in (0, 1):
            self._padded[node] = self._call(node, padded_size, self.slots, node.args[1])
        elif only_packed and op_name(node) == "select" and node.args[1:] in ((1, 0), (1, -1)):
            args = self._packed[source], self.slots, node.args[2]
            self._padded[node] = self._call(node, unpack_position, *args)
        else:
            self._padded[node] = self.graph.node_copy(node, self.padded)

    def packed(self, node: fx.Node) -> fx.Node:
        if node not in self._packed:
            self._packed[node] = self._call(node, pack, self._padded[node], self.tokens)
        return self._packed[node]

    def padded(self, node: fx.Node) -> fx.Node:
        if node not in self._padded:
            self._padded[node] = self._call(node, unpack, self._packed[node], self.slots)
        return self._padded[node]

    def _runs_packed(self, node: fx.Node) -> bool:
        """Products are worth packing for. Cheap work just stays in the layout that it finds."""
        if node not in self.packable:
            return False
        finds_packed = any(source in self._packed for source in node.all_input_nodes)
        return finds_packed or op_name(node) in ("linear", "matmul")

    def _operand(self, node: fx.Node) -> fx.Node:
        in_parts = not is_tensor(node) and node in self._packed  # As `chunk` gives.
        return (
            self.packed(node) if in_parts or holds_tokens(node, self.stream) else self.padded(node)
        )

    def _call(self, original: fx.Node, target: Any, *args: Any) -> fx.Node:
        node = self.graph.call_function(target, args)
        node.meta["val"] = original.meta["val"]  # Fusion reads shapes as the model had them.
        return node
