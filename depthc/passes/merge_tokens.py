"""Lets similar tokens share one trip through a span."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch

from depthc.compiler import ops
from depthc.compiler.fixed import WHOLE
from depthc.compiler.graphs import example_shape
from depthc.compiler.merging import Merge
from depthc.compiler.piece import HIDDEN
from depthc.compiler.program import Program
from depthc.compiler.tokenwise import position_read
from depthc.compiler.weighing import SIZES
from depthc.errors import PolicyError
from depthc.passes.placing import fixed_inputs, wrap_span
from depthc.policies import rules


@dataclass(frozen=True)
class MergeTokens:
    rule: rules.Merge

    def __call__(self, program: Program) -> Program:
        return wrap_span(program, self.rule.blocks, functools.partial(self._merge, program))

    def _merge(self, program: Program, span: list[ops.Block]) -> Merge:
        shares = [round(WHOLE * share) for share in self.rule.keep]
        by_first = position_read(program.head.piece) == 0 and not program.bridges
        focus = self.rule.focus if by_first else [0.0] * len(span)
        merge = Merge(span, fixed_inputs(program, span), shares, focus)
        _check_interchangeable(program, merge)
        return merge


@torch.no_grad()
def _check_interchangeable(program: Program, merge: Merge) -> None:
    """A token of size two must act as two copies of it do, with the tokens in any order."""
    state = program.embed({name: t[-1:] for name, t in program.origin.example.items()})
    for bridge in (bridge for bridge in program.bridges if bridge.first <= merge.index):
        state = bridge(state)
    shape = 1, *example_shape(merge.inputs[HIDDEN])[1:]
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    given = merge.given(replace(state, hidden=noise))
    picked = torch.arange(-1, shape[1]).clamp(min=0).flip(0)[None]
    once = given | {SIZES: picked[0].bincount()[None].float()}
    block: Any
    for index, block in zip(merge.blocks, merge.span, strict=True):
        try:
            twice = merge.sides_at(given, picked) | {SIZES: torch.ones(picked.shape)}
            twice[HIDDEN] = noise[:, picked[0]]
            expected, found = (
                block.finish(x | {HIDDEN: block.attend(x)[0]}) for x in (once, twice)
            )
            tolerance = 1e-3 * float(expected.abs().max())
            torch.testing.assert_close(found, expected[:, picked[0]], rtol=0, atol=tolerance)
        except (AssertionError, RuntimeError, IndexError) as error:
            raise PolicyError(
                f"Block {index} depends on the number or the order of its tokens, as windows and "
                "convolutions do, so they cannot be merged."
            ) from error
