"""Skips, repeats and reorders blocks, the same way for every row."""

from __future__ import annotations

from dataclasses import dataclass

from depthc.compiler import ops
from depthc.compiler.program import Program
from depthc.passes.placing import check_in_range


@dataclass(frozen=True)
class Rearrange:
    """Applies to a freshly captured Program. A block left out takes its weights with it."""

    blocks: list[int]

    def __call__(self, program: Program) -> Program:
        check_in_range(program, self.blocks)
        by_index = {op.index: op for op in program.body if isinstance(op, ops.Block)}
        return program.with_body([by_index[index] for index in self.blocks])
