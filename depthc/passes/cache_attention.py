"""Gives a language model's attention a cache, with one slot for each visit to a block."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

import torch

from depthc.compiler import ops
from depthc.compiler.attention import mask_window, open_block
from depthc.compiler.cutting import cut_piece
from depthc.compiler.decoder import CachedBlock, TokenAnswer, TokenEmbed
from depthc.compiler.graphs import op_name, placeholders, results
from depthc.compiler.piece import HIDDEN, Piece
from depthc.compiler.program import Program
from depthc.errors import CaptureError, summary_of
from depthc.passes.placing import with_blocks
from depthc.runtime.signature import Signature


@dataclass(frozen=True)
class CacheAttention:
    """Applies once the rules are in place, and leaves any other kind of model as it is.

    The masks go: a token sees the positions up to its own, within its window.
    """

    def __call__(self, program: Program) -> Program:
        if not program.origin.generates:
            return program
        embedding = program.embed.piece
        sides = dict(zip(program.embed.row_axes, results(embedding.graph)[1:], strict=True))
        window_of = functools.cache(lambda name: mask_window(embedding, sides[name]))

        @functools.cache
        def cached(block: ops.Block) -> ops.Block:
            opened = open_block(block.piece, window_of)
            return block if opened is None else CachedBlock(block, opened)

        body = [with_blocks(op, cached) for op in program.body]
        if program.head.piece.input_names != [HIDDEN]:
            raise CaptureError("its head reads more than the last block's output")
        pieces = [piece for op in body for piece in op.modules() if isinstance(piece, Piece)]
        read = [name for name in sides if any(name in piece.input_names for piece in pieces)]
        example = dict(list(program.origin.example.items())[:2])
        origin = replace(program.origin, example=example)
        return Program(origin, _token_embed(program, read), body, TokenAnswer(program.head.piece))


@torch.no_grad()
def check_cacheable(captured: Program) -> None:
    """Raises a CaptureError unless tokens, taken apart, give what the whole rows do."""
    calls = (op_name(n) for p in captured.modules() if isinstance(p, Piece) for n in p.graph.nodes)
    if "scaled_dot_product_attention" not in calls:
        raise CaptureError("no block calls scaled_dot_product_attention")
    cached = CacheAttention()(captured)
    real = captured.origin.example["attention_mask"].bool()
    try:
        (expected,), (found,) = (p(p.origin.example).answers for p in (captured, cached))
    except (RuntimeError, ValueError) as error:
        raise CaptureError(f"it does not run on single tokens ({summary_of(error)})") from error
    if not torch.allclose(found[real], expected[real], atol=1e-3 * float(expected.abs().max())):
        raise CaptureError("its tokens meet outside attention")


def final_signature(program: Program) -> Signature:
    """What callers will pass. A cached model works out position_ids for itself."""
    signature = program.signature
    if not program.origin.generates:
        return signature
    return replace(signature, inputs=signature.inputs[:2], positional=signature.positional[:2])


def _token_embed(program: Program, read: list[str]) -> TokenEmbed:
    embed = program.embed
    ids, _, positions = placeholders(embed.piece.graph)
    hidden, *sides = results(embed.piece.graph)
    ends = [hidden, *(dict(zip(embed.row_axes, sides, strict=True))[name] for name in read)]
    piece = cut_piece(embed.piece, {ids: "ids", positions: "positions"}, ends)
    row_axes = {name: embed.row_axes[name] for name in read}
    if len(piece.input_names) > 2 or any(axis != 0 for axis in row_axes.values()):
        raise CaptureError("its blocks read the mask, or positions that are not position_ids")
    return TokenEmbed(piece, row_axes, final_signature(program))
