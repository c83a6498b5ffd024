"""Skips, repeats and reorders blocks, the same way for every row."""

from __future__ import annotations

from dataclasses import dataclass

from depthc.compiler import ops
from depthc.compiler.program import Program
from depthc.errors import PolicyError
from depthc.passes.placing import check_in_range


@dataclass(frozen=True)
class Rearrange:
    """Applies to a freshly captured Program. A block left out takes its weights with it."""

    blocks: list[int]

    def __call__(self, program: Program) -> Program:
        check_in_range(program, self.blocks)
        blocks, bridges = program.plain_blocks, program.bridges
        body: list[ops.Op] = []
        floor = 0
        for index in self.blocks:
            while bridges and bridges[0].first <= index:
                floor = bridges[0].first
                body.append(bridges.pop(0))
            if index < floor:
                raise PolicyError(
                    f"Block {index} comes after block {floor} or a later one, which is in the next "
                    f"stack. A chain takes the stacks in their order: {program.origin.stack}."
                )
            body.append(blocks[index])
        return program.with_body([*body, *bridges])
