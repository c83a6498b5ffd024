"""A Program as text: one line an op, and one line for a run of plain blocks."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from depthc.compiler import ops
from depthc.compiler.fixed import WHOLE, TopTokens
from depthc.compiler.merging import Merge
from depthc.compiler.piece import Piece
from depthc.spans import format_blocks


def format_program(embed: ops.Embed, body: Sequence[ops.Op]) -> str:
    inputs = ", ".join(spec.name for spec in embed.signature.inputs)
    outputs = ", ".join(embed.signature.outputs)
    takes_path = body and isinstance(body[0], ops.ReadPath)  # Its gates would fill a screen.
    lines = ["embed", *_lines(body[:1] if takes_path else body), "head"]
    return "\n  ".join([f"program({inputs}) -> {outputs}", *lines])


def describe(op: ops.Op) -> str:
    return _action(op) + ", for each token" * (isinstance(op, ops.Control) and op.per_token)


def _action(op: ops.Op) -> str:
    match op:
        case ops.Block():
            return _blocks([op])
        case ops.Parallel():
            return f"average {_blocks(op.body)} side by side"
        case ops.Bridge():
            return f"bridge to {op.stack}" if op.stack else "start again"
        case TopTokens():
            half = f" {op.part}" if op.part else ""
            span = f"{_numbered(op.indices)}{half}"
            return f"{span} for the top {_shares(op.shares)} of the tokens by {_name(op.gate)}"
        case Merge():
            return f"merge tokens in {_numbered(op.indices)}, down to {_shares(op.shares)}"
        case ops.Skip():
            return f"skip {_blocks(op.body)} unless {_name(op.gate)} > 0"
        case ops.Loop():
            return f"loop {_blocks(op.body)} while {_name(op.gate)} > 0, at most {op.cap} turns"
        case ops.Route():
            return f"route {_blocks(op.body)} for argmax {_name(op.gate)} turns"
        case ops.Exit():
            return f"exit with {_name(op.head)} if {_name(op.gate)} > {op.threshold:.3g}"
        case ops.Leave():
            return f"exit if {_name(op.gate)} > {op.threshold:.3g}"
        case ops.ReadPath():
            blocks = format_blocks(range(op.block_count))
            return f"any path through blocks {blocks} that turns back at most {op.sweeps - 1} times"
        case ops.Watch():
            return f"watch {_name(op.head)}"
    return type(op).__name__


def _lines(body: Sequence[ops.Op]) -> Iterator[str]:
    for plain, run in itertools.groupby(body, _is_whole_block):
        if plain:
            yield _blocks([op for op in run if isinstance(op, ops.Block)])
        else:
            yield from map(describe, run)


def _is_whole_block(op: ops.Op) -> bool:
    return isinstance(op, ops.Block) and op.part is None


def _blocks(blocks: Sequence[ops.Block]) -> str:
    text = _numbered([block.index for block in blocks])
    if blocks and blocks[-1].part is not None:
        text += f" {blocks[-1].part}"
    if blocks and blocks[-1].position is not None:
        text += f" (ending on position {blocks[-1].position} only)"
    return text


def _numbered(indices: Sequence[int]) -> str:
    return f"{'block' if len(indices) == 1 else 'blocks'} {format_blocks(indices)}"


def _shares(shares: Sequence[int]) -> str:
    return "/".join(f"{100 * share / WHOLE:.0f}" for share in shares) + "%"


def _name(piece: Piece) -> str:
    return piece.meta.get("name", "piece")
