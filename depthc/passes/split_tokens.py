"""Makes a row of each token, where some gate decides for tokens and there is no cache."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch

from depthc.compiler import ops
from depthc.compiler.encoder import JoinTokens, SplitTokens, TokenBlock
from depthc.compiler.piece import HIDDEN
from depthc.compiler.program import Program
from depthc.errors import PolicyError
from depthc.passes.placing import check_one_stack, with_blocks


@dataclass(frozen=True)
class RouteTokens:
    def __call__(self, program: Program) -> Program:
        if not program.routes_tokens:
            return program
        check_one_stack(program, "A threshold for each token")
        if any(isinstance(op, ops.Exit) for op in program.body) and not answers_by_token(program):
            raise PolicyError(
                "The model's head does not answer for each token on its own, so an exit for tokens "
                "can have no head. Give it head=None, and a gate that reads the stream."
            )
        embed, opened = program.embed, functools.cache(TokenBlock)
        return Program(
            program.origin,
            SplitTokens(embed.piece, embed.row_axes, embed.signature),
            [with_blocks(op, opened) for op in program.body],
            JoinTokens(program.head.piece),
        )


@torch.no_grad()
def answers_by_token(program: Program) -> bool:
    """Whether the head gives a token the same answer alone as in its row."""
    head, signature = program.head.piece, program.signature
    if signature.per_token_outputs != signature.outputs or head.input_names != [HIDDEN]:
        return False
    hidden = program.embed(program.origin.example).hidden
    try:
        alone = head(hidden.flatten(0, 1).unsqueeze(1))
        pairs = zip(head(hidden), alone, strict=True)
        return all(torch.allclose(a.flatten(), b.flatten(), atol=1e-3) for a, b in pairs)
    except RuntimeError:
        return False
