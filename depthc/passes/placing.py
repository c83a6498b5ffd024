"""Finds the place in a Program that a rule's block numbers mean."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from depthc.compiler import ops
from depthc.compiler.program import Program
from depthc.errors import PolicyError
from depthc.spans import format_blocks


def check_in_range(program: Program, blocks: Sequence[int]) -> None:
    count = program.origin.block_count
    if max(blocks) >= count:
        raise PolicyError(
            f"Block {max(blocks)} is out of range: {program.origin.stack} has {count} blocks, "
            f"numbered 0 to {count - 1}."
        )


def wrap_span(
    program: Program,
    blocks: list[int],
    wrap: Callable[[list[ops.Block]], ops.Op],
    part: str | None = None,
) -> Program:
    """Replace the span with `wrap(span)` wherever the program runs it ungated."""
    check_in_range(program, blocks)
    body: list[ops.Op] = []
    for op in program.body:
        body.append(op)
        span = [last for last in body[-len(blocks) :] if isinstance(last, ops.Block)]
        if [(block.index, block.part) for block in span] == [(index, part) for index in blocks]:
            body[-len(blocks) :] = [wrap(span)]
    if body == program.body:
        raise PolicyError(
            f"The span {format_blocks(blocks)} does not run as plain blocks in a row. It must be "
            f"part of the chain, and may not overlap another rule's span. So far:\n{program}"
        )
    return program.with_body(body)
