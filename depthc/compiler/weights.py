"""A captured Program's weights, under the names that the model gives them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from depthc.compiler import ops
from depthc.compiler.piece import Piece
from depthc.compiler.program import Program


def named_weights(*parts: nn.Module) -> dict[str, Tensor]:
    """The weights of a Program, or of some of its ops. One that is shared is named once."""
    names: dict[Tensor, str] = {}
    for piece in (p for part in parts for p in part.modules() if isinstance(p, Piece)):
        for path, weight in piece.weights.items():
            names.setdefault(weight, path.partition(".")[2])  # The first part is our wrapper's.
    return {name: weight for weight, name in names.items()}


def map_weights(captured: Program, change: Callable[[str, Tensor], Tensor]) -> Program:
    """The same plain blocks, reading `change(name, weight)` in place of each weight."""
    changed = {weight: change(name, weight) for name, weight in named_weights(captured).items()}

    def rebuilt(piece: Piece) -> Piece:
        weights = {path: changed[weight] for path, weight in piece.weights.items()}
        return Piece(weights, piece.copy_graph())

    embed = ops.Embed(rebuilt(captured.embed.piece), captured.embed.row_axes, captured.signature)

    def changed_op(op: Any) -> ops.Op:
        if isinstance(op, ops.Bridge):
            return ops.Bridge(rebuilt(op.piece), op.row_axes, op.stack, op.first)
        return ops.Block(op.index, rebuilt(op.piece))

    body = list(map(changed_op, captured.body))
    return Program(captured.origin, embed, body, ops.Head(rebuilt(captured.head.piece)))
