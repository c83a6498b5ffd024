"""Takes a piece through packing, fusion and export, and stamps it wherever it is called."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from depthc.backends.onnx.fuse import fuse
from depthc.backends.onnx.pack import packed_graph
from depthc.backends.onnx.scope import Scope
from depthc.backends.onnx.templates import Constants, Instance, instantiate
from depthc.compiler.piece import HIDDEN, Piece
from depthc.errors import BackendError


class PieceLowering:
    def __init__(self, *, packed: bool, int8: bool) -> None:
        self.packed = packed
        self.int8 = int8
        self._constants = Constants()
        self._instances: dict[Piece, Instance] = {}

    def call(
        self,
        scope: Scope,
        piece: Piece,
        read: Callable[[str], ir.Value],
        label: str,
        *,
        is_block: bool = False,
    ) -> list[ir.Value]:
        """Add the piece to the scope. `read` gives each of its inputs by name."""
        if piece not in self._instances:
            try:
                self._instances[piece] = self._lower(piece, is_block)
            except BackendError as error:
                raise BackendError(f"Cannot lower {label}: {error}.") from error
        instance = self._instances[piece]
        arguments = [read(item) if isinstance(item, str) else item for item in instance.arguments]
        return scope.stamp(instance.template, arguments, label)

    def _lower(self, piece: Piece, is_block: bool) -> Instance:
        if self.packed and HIDDEN in piece.input_names:
            graph = packed_graph(piece, gives_stream=is_block)
        else:
            graph = piece.copy_graph()
        # Gates and heads stay in float: they cost little, and their errors change answers.
        fuse(graph, int8=self.int8 and is_block)
        return instantiate(graph, piece, self._constants)
