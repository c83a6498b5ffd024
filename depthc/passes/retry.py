"""Sends the rows whose cheap pass ends unsure back to the start, for every block."""

from __future__ import annotations

from dataclasses import dataclass

from depthc.compiler import ops
from depthc.compiler.cutting import cut_piece
from depthc.compiler.graphs import results
from depthc.compiler.modules import answer_reader
from depthc.compiler.piece import HIDDEN, Piece
from depthc.compiler.program import Program
from depthc.errors import PolicyError
from depthc.passes.placing import check_one_stack
from depthc.policies import rules

_START = "start"


@dataclass(frozen=True)
class AddRetry:
    """An exit with the model's own head, a bridge back to the first stream, and the blocks."""

    rule: rules.Retry
    blocks: list[ops.Block]

    def __call__(self, program: Program) -> Program:
        check_one_stack(program, "Retry")
        if program.origin.generates:
            raise PolicyError("A language model cannot retry a token. Use a Loop.")
        embed, head = program.embed, Piece(program.head.piece, program.head.piece.copy_graph())
        head.meta["name"] = "the head"
        graph = embed.piece.copy_graph()
        graph.output_node().args = ((*results(graph), results(graph)[0]),)
        keeping = ops.Embed(
            Piece(embed.piece, graph), {**embed.row_axes, _START: 0}, embed.signature
        )
        first = self.blocks[0].piece
        (start,) = results(first.graph)  # Any node with the stream's shape would do.
        back = ops.Bridge(cut_piece(first, {first.stream: HIDDEN, start: _START}, [start]), {})
        leave = ops.Exit(head, answer_reader(head, self.rule.gate), self.rule.threshold)
        return Program(
            program.origin, keeping, [*program.body, leave, back, *self.blocks], program.head
        )
