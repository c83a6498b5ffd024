"""Finds the place in a Program that a rule's block numbers mean."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import fx

from depthc.compiler import ops
from depthc.compiler.graphs import dims
from depthc.compiler.piece import HIDDEN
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


def check_one_stack(program: Program, feature: str) -> None:
    if program.bridges:
        raise PolicyError(
            f"{feature} works on one stack, and the model has {program.origin.stack}. Name one "
            "with stack= or --stack."
        )


def check_has_tokens(program: Program, block: int) -> None:
    padding = program.signature.padding
    if len(dims(program.stream_at(block))) != 3:
        raise PolicyError(
            f"Block {block} reads a map of pixels, not tokens, so only whole rows can be routed."
        )
    if padding is not None and not padding.ignored and not program.origin.generates:
        raise PolicyError("The model reads its padding, so only whole rows can be routed.")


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


def with_blocks(op: ops.Op, change: Callable[[ops.Block], ops.Block]) -> ops.Op:
    if isinstance(op, ops.Block):
        return change(op)
    if isinstance(op, ops.Parallel | ops.SpanControl):
        return op.with_span([change(block) for block in op.body])
    return op


def fixed_inputs(program: Program, span: Sequence[ops.Block]) -> dict[str, fx.Node]:
    """What a span reads, for routing of a fixed size."""
    if program.origin.generates:
        raise PolicyError(
            "A language model's token cannot be ranked against those that are still to come. Use "
            "a threshold: per_token=True, and no keep."
        )
    check_has_tokens(program, span[0].index)
    known = {HIDDEN: program.stream_at(span[0].index), **program.sides}
    return {name: known[name] for block in span for name in block.piece.input_names}
