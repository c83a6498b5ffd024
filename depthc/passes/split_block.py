"""Makes two ops of a block, so that a gate can sit on either half."""

from __future__ import annotations

from dataclasses import dataclass

from depthc.compiler import ops
from depthc.compiler.halves import halves
from depthc.compiler.program import Program
from depthc.errors import PolicyError
from depthc.runtime.plan import PARTS


@dataclass(frozen=True)
class SplitBlock:
    index: int

    def __call__(self, program: Program) -> Program:
        body: list[ops.Op] = []
        split: list[ops.Op] = []
        for op in program.body:
            if isinstance(op, ops.Block) and op.index == self.index and op.part is None:
                split = split or self._halves(op)
                body += split
            else:
                body.append(op)
        return program.with_body(body)

    def _halves(self, block: ops.Block) -> list[ops.Op]:
        pieces = halves(block.piece)
        if pieces is None:
            raise PolicyError(
                f"Block {self.index} has no halves: expected attention, then a feed-forward layer "
                "with a residual connection of its own. Gate the whole block."
            )
        return [ops.Block(self.index, p, part=name) for p, name in zip(pieces, PARTS, strict=True)]
