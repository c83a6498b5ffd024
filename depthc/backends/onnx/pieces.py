"""Takes a piece through packing and fusion, and writes it into a scope wherever it is called."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

import onnx_ir as ir
import torch
from torch import SymInt, fx

from depthc.backends.constants import Constants
from depthc.backends.onnx.aten import TRANSLATIONS, Translation
from depthc.backends.onnx.call import Call
from depthc.backends.onnx.exporter import export_node
from depthc.backends.onnx.fuse import FUSIONS, Fusions, fuse
from depthc.backends.onnx.kernels import KERNELS
from depthc.backends.onnx.pack import packed_graph
from depthc.backends.onnx.scope import Scope
from depthc.compiler.graphs import constant_nodes, op_name, results, value
from depthc.compiler.piece import HIDDEN, Piece
from depthc.errors import BackendError

_SIZE_ARITHMETIC: dict[Any, str] = {
    operator.add: "Add",
    operator.sub: "Sub",
    operator.mul: "Mul",
    operator.neg: "Neg",
    operator.mod: "Mod",
    operator.floordiv: "Div",
    torch.sym_min: "Min",
    torch.sym_max: "Max",
}


class PieceLowering:
    def __init__(
        self,
        *,
        packed: bool,
        quantize: Callable[[fx.Graph], None] | None,
        fusions: Fusions = FUSIONS,
        translations: Mapping[str, Translation] = TRANSLATIONS,
    ) -> None:
        self.fusions = fusions
        self.translations = translations
        self.packed = packed
        self.quantize = quantize
        self._constants = Constants()
        self._graphs: dict[Piece, fx.Graph] = {}

    def call(
        self,
        scope: Scope,
        piece: Piece,
        read: Callable[[str], ir.Value],
        label: str,
        *,
        is_block: bool = False,
        gives_stream: bool = False,
        tokenwise: bool = False,
    ) -> list[ir.Value]:
        """Add the piece's nodes, named after `label`. `read` gives each input by its name.

        A block gives a stream. A `tokenwise` piece takes tokens in any layout, and is not packed.
        """
        if piece not in self._graphs:
            packs = self.packed and HIDDEN in piece.input_names and not tokenwise
            self._graphs[piece] = self._rewrite(piece, is_block, packs, is_block or gives_stream)
        graph = self._graphs[piece]
        constants = constant_nodes(graph)
        values: dict[fx.Node, Any] = {}
        for node in graph.nodes:
            if node.op == "placeholder" and node.users:
                values[node] = read(node.target)
            elif node in constants:
                if not constants.issuperset(node.users):
                    values[node] = self._constants.evaluate(node, piece)
            elif node.op == "call_function":
                try:
                    values[node] = _translate(
                        scope.labelled(label), node, values, self.translations
                    )
                except BackendError as error:
                    raise BackendError(f"In {label}: {error}") from error
        return [scope.value(values[node]) for node in results(graph)]

    def _rewrite(self, piece: Piece, is_block: bool, packs: bool, gives_stream: bool) -> fx.Graph:
        graph = packed_graph(piece, gives_stream=gives_stream) if packs else piece.copy_graph()
        fuse(graph, self.fusions)
        # Gates and heads stay in float: they cost little, and their errors change answers.
        if self.quantize and is_block:
            self.quantize(graph)
        return graph


def _translate(
    scope: Scope, node: fx.Node, values: dict[fx.Node, Any], translations: Mapping[str, Translation]
) -> Any:
    args: Any = fx.map_arg(node.args, values.__getitem__)
    if callable(node.target) and node.target in KERNELS:
        return node.target(scope, *args, **node.kwargs)
    if node.target is operator.getitem:
        return args[0][args[1]]
    if node.target in _SIZE_ARITHMETIC and isinstance(value(node), SymInt):
        if node.target is operator.floordiv:  # Div rounds toward zero, so leave it no remainder.
            args = scope.op("Sub", args[0], scope.op("Mod", *args)), args[1]
        return scope.op(_SIZE_ARITHMETIC[node.target], *args)
    translation = translations.get(op_name(node))
    result = translation(Call(scope, node, values)) if translation else None
    return export_node(scope, node, values) if result is None else result
