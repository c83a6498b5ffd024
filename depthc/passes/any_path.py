"""Makes the path an input: every block, several times over, each behind a gate that reads it."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from depthc.compiler import ops
from depthc.compiler.cutting import cut
from depthc.compiler.graphs import op_name, results
from depthc.compiler.piece import VISITS, Piece
from depthc.compiler.program import Program
from depthc.compiler.tracing import trace
from depthc.passes.placing import check_one_stack
from depthc.spans import check_length


@dataclass(frozen=True)
class FollowGivenPath:
    """A path is some rising runs of blocks, and each run takes one sweep of the stack.

    Written out so, every visit has a slot in a cache, and every backend can already run it.
    """

    sweeps: int

    def __call__(self, program: Program) -> Program:
        check_one_stack(program, "AnyPath")
        blocks = program.plain_blocks
        check_length(count := len(blocks) * self.sweeps)
        traced = trace(_FirstVisit(), [torch.zeros(2, count)], [[]])
        first = cut(traced, {traced.inputs[0]: VISITS}, results(traced.graph))
        skips = [ops.Skip([blocks[n % len(blocks)]], _gate(first, n)) for n in range(count)]
        return program.with_body([ops.ReadPath(len(blocks), self.sweeps), *skips])


class _FirstVisit(nn.Module):
    def forward(self, *visits: Tensor) -> tuple[Tensor]:
        return (visits[0][:, 0],)


def _gate(first: Piece, visit: int) -> Piece:
    graph = first.copy_graph()
    next(node for node in graph.nodes if op_name(node) == "select").update_arg(2, visit)
    return Piece(first, graph)
