"""A program's pieces, in the forms and the precision that its stages use."""

from __future__ import annotations

import functools

import torch

from depthc.backends.staged import glue
from depthc.backends.staged.gates import merged
from depthc.backends.staged.grid_writer import GridWriter
from depthc.backends.staged.half import in_half, stream_dtype
from depthc.backends.staged.token_writer import TokenWriter
from depthc.backends.staged.writer import Maker, Writer
from depthc.compiler.graphs import dims
from depthc.compiler.piece import MASK, Piece
from depthc.compiler.program import Program


class Pieces:
    """What the stages of one program share."""

    def __init__(self, program: Program, precision: str) -> None:
        self.program = program
        self.narrow = torch.float32 if precision == "fp32" else torch.float16
        self.stream = torch.float32 if precision == "fp32" else stream_dtype(program)
        self.width = dims(program.embed.piece.stream)[-1]
        generates = program.origin.generates
        self.embedding = program.embed.piece if generates else glue.with_mask(program.embed)
        self.embedded = {**program.embed.row_axes, **({} if generates else {MASK: 0})}
        self.sides = {
            n: a for lead in program.bridges for n, a in lead.row_axes.items()
        } | self.embedded
        self.unspread = functools.cache(glue.unspread)
        self.merged, self._in_half = functools.cache(merged), functools.cache(in_half)

    def typed(self, piece: Piece, dtypes: tuple[torch.dtype, ...]) -> Piece:
        is_exact = self.narrow == torch.float32
        return piece if is_exact else self._in_half(piece, dtypes, piece is self.embedding)

    def writer(self, maker: Maker) -> Writer:
        if self.program.routes_tokens:
            return GridWriter(self, maker)
        return (TokenWriter if self.program.origin.generates else Writer)(self, maker)
