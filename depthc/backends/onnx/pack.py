"""Rewrites a piece so that its tokenwise work never touches padding.

The stream becomes [1, real tokens, features]. Values are spread back to [rows, length, features]
only for what mixes tokens, such as attention. Two index tensors do the moving:

    tokens [real tokens]    where each real token lies in the flattened padded batch
    slots [rows, length]    where each position lies in the packed stream; padding points at a
                            token of its own row, which the model's mask then hides

Routing of a fixed size makes shorter streams inside its piece. Each gets such a layout of its own.
"""

from __future__ import annotations

import operator
from typing import Any

import onnx_ir as ir
from torch import fx

from depthc.backends.onnx.kernels import attention, kernel
from depthc.backends.onnx.scope import Scope
from depthc.compiler.graphs import Dims, dims, is_tensor, op_name, placeholders, results
from depthc.compiler.piece import HIDDEN, QUERIES, Piece
from depthc.compiler.tokenwise import filled_masks, packable_nodes

# The inputs that a packed piece gains. `Rows` makes them.
LAYOUT = ("tokens", "slots", "one_full_row")


def places_of(scope: Scope, flags: ir.Value) -> ir.Value:
    return scope.op("Squeeze", scope.op("NonZero", flags), [0])


def with_first(scope: Scope, mask: ir.Value) -> ir.Value:
    """Position 0 is kept even as padding: heads read it, and it gives every row a token."""
    length = scope.op("Squeeze", scope.op("Shape", mask, start=1))
    return scope.op("Or", mask, scope.op("Equal", scope.op("Range", 0, length, 1), 0))


def layout_of(scope: Scope, kept: ir.Value) -> tuple[ir.Value, ir.Value]:
    """`tokens` and `slots`, for a stream that holds just the kept positions."""
    flat = scope.op("Reshape", kept, [-1])
    so_far = scope.op("CumSum", scope.op("Cast", flat, to=ir.DataType.INT64), 0)
    slots = scope.op("Reshape", scope.op("Sub", so_far, 1), scope.op("Shape", kept))
    return places_of(scope, flat), slots


@kernel
def shorter_layout(scope: Scope, filled: ir.Value) -> tuple[ir.Value, ir.Value]:
    return layout_of(scope, with_first(scope, filled))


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


def spread_attention(
    scope: Scope, tokens: ir.Value, slots: Any, operands: Any, mask: Any, **attributes: Any
) -> ir.Value:
    """From packed query, key and value, each with its `slots`, to a result packed by `tokens`."""
    padded = [unpack(scope, *pair) for pair in zip(operands, slots, strict=True)]
    return pack(scope, attention(scope, *padded, mask, **attributes), tokens)


@kernel
def packed_attention(
    scope: Scope,
    one_row: ir.Value,
    tokens: ir.Value,
    slots: Any,
    operands: Any,
    mask: Any,
    **attributes: Any,
) -> ir.Value:
    """One row without padding is laid out the same either way, so batch 1 moves nothing."""
    return scope.if_(
        one_row,
        lambda inner: [attention(inner, *operands, mask, **attributes)],
        lambda inner: [spread_attention(inner, tokens, slots, operands, mask, **attributes)],
    )[0]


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
        self.packable = packable_nodes(piece.graph, piece.stream)
        self._padded = {node: self.graph.node_copy(node) for node in placeholders(piece.graph)}
        streams = [node for node in self._padded if node.target in (HIDDEN, QUERIES)]
        self._packed = {node: self._padded.pop(node) for node in streams}
        tokens, slots, _ = map(self.graph.placeholder, LAYOUT)
        self._layouts: dict[Dims, Any] = {dims(piece.stream)[:2]: (tokens, slots)}
        self._filled = filled_masks(piece.graph)

    def add(self, node: fx.Node) -> None:
        source: Any = node.args[0] if node.args else None
        only_packed = isinstance(source, fx.Node) and source not in self._padded
        if self._runs_packed(node):
            self._packed[node] = self.graph.node_copy(node, self._operand)
        elif only_packed and op_name(node) == "sym_size" and node.args[1] in (0, 1):
            self._padded[node] = self._call(node, padded_size, self._slots(source), node.args[1])
        elif only_packed and op_name(node) == "select" and node.args[1:] in ((1, 0), (1, -1)):
            args = self._packed[source], self._slots(source), node.args[2]
            self._padded[node] = self._call(node, unpack_position, *args)
        else:
            self._padded[node] = self.graph.node_copy(node, self.padded)
        if node in self._filled:
            both = self.graph.call_function(shorter_layout, (self._padded[node],))
            parts = [self.graph.call_function(operator.getitem, (both, n)) for n in range(2)]
            self._layouts[dims(node)] = parts

    def packed(self, node: fx.Node) -> fx.Node:
        if node not in self._packed:
            tokens, _ = self._layouts[dims(node)[:2]]
            self._packed[node] = self._call(node, pack, self._padded[node], tokens)
        return self._packed[node]

    def padded(self, node: fx.Node) -> fx.Node:
        if node not in self._padded:
            self._padded[node] = self._call(node, unpack, self._packed[node], self._slots(node))
        return self._padded[node]

    def _slots(self, node: fx.Node) -> fx.Node:
        return self._layouts[dims(node)[:2]][1]

    def _runs_packed(self, node: fx.Node) -> bool:
        """Products are worth packing for. Cheap work just stays in the layout that it finds."""
        if node not in self.packable:
            return False
        finds_packed = any(source in self._packed for source in node.all_input_nodes)
        return finds_packed or op_name(node) in ("linear", "matmul")

    def _operand(self, node: fx.Node) -> fx.Node:
        in_parts = not is_tensor(node) and node in self._packed  # As `chunk` gives.
        holds_tokens = len(dims(node)) == 3 and dims(node)[:2] in self._layouts
        return self.packed(node) if in_parts or holds_tokens else self.padded(node)

    def _call(self, original: fx.Node, target: Any, *args: Any) -> fx.Node:
        node = self.graph.call_function(target, args)
        node.meta["val"] = original.meta["val"]  # Fusion reads shapes as the model had them.
        return node
