"""How much each input channel of a weight matters, so that rounding can spare those that do.

A model's large channels are the same whatever it reads, so random tokens show them. No data is
needed, and the result is the same on every run.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor, fx

from depthc.compiler import ops
from depthc.compiler.graphs import EXPERT_PRODUCTS, constant_nodes, dims, op_name, results
from depthc.compiler.piece import Piece
from depthc.compiler.program import Program

_PRODUCTS = ("linear", "addmm", "matmul", "mm", *EXPERT_PRODUCTS)
_ROWS, _LENGTH = 4, 48
_FLOOR = 0.02  # A channel that is quiet here may not be so on real text.


@torch.no_grad()
def channel_importance(program: Program) -> dict[str, Tensor]:
    """By the weight's name: the mean share of a token's energy in each channel that it reads."""
    found: dict[str, Tensor] = {}
    state = program.embed(_random_text(program))
    blocks = [part for op in program.body for part in op.modules() if isinstance(part, ops.Block)]
    for op in [*blocks, program.head]:
        with contextlib.ExitStack() as hooks:
            for piece in (part for part in op.modules() if isinstance(part, Piece)):
                hooks.enter_context(piece.register_forward_pre_hook(_Meter(piece, found).hook))
            state = op(state)
    return found


def weight_name(node: fx.Node) -> str:
    """Of the first weight that a constant is made from. Merged weights read the same input."""
    while node.op != "get_attr" and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return str(node.target)


class _Meter(fx.Interpreter):
    def __init__(self, piece: Piece, found: dict[str, Tensor]) -> None:
        super().__init__(piece)
        self.found = found
        self.constants = constant_nodes(piece.graph)

    def hook(self, piece: Any, inputs: tuple[Tensor, ...]) -> None:
        self.run(*inputs)

    def run_node(self, n: fx.Node) -> Any:
        matrices = [source for source in n.all_input_nodes if len(dims(source)) > 1]
        if op_name(n) in _PRODUCTS and [m in self.constants for m in matrices] == [False, True]:
            x: Any = self.env[matrices[0]]
            energy = x.flatten(0, -2).square()
            # Each token counts alike. A sequence's first would otherwise drown the others.
            shares = energy / energy.mean(1, keepdim=True).clamp(min=1e-30)
            self.found.setdefault(weight_name(matrices[1]), shares.mean(0).nan_to_num() + _FLOOR)
        return super().run_node(n)


def _random_text(program: Program) -> dict[str, Tensor]:
    """Tokenizers number common tokens first, so this draws them by Zipf's law."""
    vocabulary = dims(results(program.head.piece.graph)[0])[-1]
    length = min(_LENGTH, program.signature.max_length or _LENGTH)
    ranks = vocabulary ** torch.rand(_ROWS, length, generator=torch.Generator().manual_seed(0))
    ids = ranks.long() - 1
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
