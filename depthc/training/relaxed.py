"""Runs a Program so that its gates get gradients.

A gate's gradient is the difference that its span makes, so here every span is computed for every
row and then mixed in. With hard decisions the answers equal the interpreter's.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from depthc.compiler import ops
from depthc.compiler.encoder import GridState
from depthc.compiler.merging import Merge
from depthc.compiler.program import Program
from depthc.compiler.state import State
from depthc.training.lessons import Batch

Decide = Callable[[Tensor], Tensor]  # From a gate's scores to how far it is open, from 0 to 1.


def straight_through(scores: Tensor) -> Tensor:
    """The hard decision, with the sigmoid's gradient."""
    soft = scores.sigmoid()
    return (scores > 0).to(soft.dtype) + (soft - soft.detach())


def held_open(scores: Tensor) -> Tensor:
    return torch.ones_like(scores)


@dataclass
class RelaxedRun:
    answers: list[Sequence[Tensor]] = field(default_factory=list)  # Each exit's, then the head's.
    turns: dict[int, Tensor] = field(default_factory=dict)  # By the gated op's place in the body.
    opened: list[Tensor] = field(default_factory=list)  # For each decision, every row's.


def run_relaxed(
    program: Program, inputs: Mapping[str, Tensor], batch: Batch, decide: Decide
) -> RelaxedRun:
    """No row leaves at an exit, so every head learns from every row.

    Tokens do leave, because the others must learn to do with what those leave behind.
    """
    run, state, depth = RelaxedRun(), program.embed(inputs), 0

    def opening(op: ops.SpanControl) -> Tensor:
        scores = state.call(op.gate)[0].float()
        run.opened.append(state.by_row((scores > 0).float()))
        return decide(scores)

    for place, op in enumerate(program.body):
        if batch.depth is not None and max(op.blocks, default=-1) >= batch.depth:
            return run
        depth = max(op.blocks, default=depth - 1) + 1
        match op:
            case _ if len(state.rows) == 0:
                break
            case ops.Exit(per_token=True) if depth < batch.settles_from:
                pass
            case ops.Exit(per_token=True):
                state = op(state)
                assert isinstance(state, GridState)
                run.answers.append(state.answers_by_row())
            case ops.Exit():
                run.answers.append(state.call(op.head))
            case ops.Skip():
                state = _mix(state, op, turns := opening(op))
                run.turns[place] = state.by_row(turns)
            case ops.Loop():
                state = op.span(state)
                going = turns = torch.ones_like(state.rows, dtype=torch.float32)
                for _ in range(op.cap - 1):
                    going = going * opening(op)
                    state, turns = _mix(state, op, going), turns + going
                run.turns[place] = state.by_row(turns)
            case Merge() if not batch.merges:
                state = op.keeping_all()(state)
            case _ if batch.dropped.isdisjoint(op.blocks):
                state = op(state)
    head = program.head
    run.answers.append(head(state).answers if program.routes_tokens else state.call(head.piece))
    return run


def _mix(state: State, op: ops.SpanControl, opening: Tensor) -> State:
    share = opening.reshape(-1, *[1] * (state.hidden.ndim - 1))
    # A token that skips a span leaves keys in each block of it from the stream that it came with.
    for part in op.body if op.per_token else [op.span]:
        after = part(state)
        state = replace(after, hidden=share * after.hidden + (1 - share) * state.hidden)
    return state
