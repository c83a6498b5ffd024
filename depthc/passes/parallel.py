"""Runs the blocks of a span side by side."""

from __future__ import annotations

from dataclasses import dataclass

from depthc.compiler import ops
from depthc.compiler.program import Program
from depthc.passes.placing import wrap_span


@dataclass(frozen=True)
class MakeParallel:
    blocks: list[int]

    def __call__(self, program: Program) -> Program:
        return wrap_span(program, self.blocks, ops.Parallel)
