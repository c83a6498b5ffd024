"""A program's steps and costs as plain data, from which routes become paths and FLOPs."""

from __future__ import annotations

from dataclasses import astuple, dataclass
from typing import Any, Sequence

import numpy as np

ATTENTION, FEED_FORWARD = PARTS = ("attention", "feed_forward")

_SPAN_CONTROLS = ("skip", "loop", "route")
_EXITS = ("exit", "leave")


@dataclass(frozen=True)
class Cost:
    """The FLOPs of one row, by its real tokens and by the positions it is padded to."""

    fixed: int = 0
    per_token: int = 0
    per_position: int = 0
    per_pair: int = 0

    def __add__(self, other: Cost) -> Cost:
        return Cost(*(a + b for a, b in zip(astuple(self), astuple(other))))

    def at(self, tokens: Any, positions: Any) -> Any:
        padded = self.per_position * positions + self.per_pair * positions**2
        return self.fixed + self.per_token * tokens + padded


@dataclass(frozen=True)
class Step:
    op: str
    blocks: list[int]
    cost: Cost  # Of one turn; for an exit, of its head and gate.
    gate_cost: Cost  # Of one decision about a span.
    part: str | None = None  # One of PARTS, for a step that runs half a block.
    keys_cost: int = 0  # In a language model: of the keys that a token leaves for a turn it skips.
    cap: int = 1  # The most turns.
    # Where a model without a cache routes its tokens: what each pays for a turn and a decision.
    token_cost: int = 0
    token_gate_cost: int = 0
    token_pair_cost: int = 0  # For each position that it attends to.


def route_width(plan: Sequence[Step]) -> int:
    return sum(step.op in (*_SPAN_CONTROLS, *_EXITS) for step in plan)


def follow_tokens(
    plan: Sequence[Step], route: np.ndarray | None, first: int, count: int
) -> tuple[list[list[int]], list[int]]:
    """For a language model's consecutive tokens, of which the first attends to `first`."""
    return follow(plan, route, np.ones(count, np.int64), first + np.arange(count))


def follow_grid(
    plan: Sequence[Step], route: np.ndarray, real: np.ndarray, positions: Any
) -> tuple[list[list[int]], list[int], np.ndarray]:
    """From a route for each token: each row's path and FLOPs, and how deep each token went.

    A block is on a row's path if any of its tokens took it.
    """
    columns, by_row = iter(np.moveaxis(route, 2, 0)), []
    running = real.astype(np.int64)
    flops, depths = np.zeros_like(running), np.zeros_like(running)
    for step in plan:
        turns = next(columns) if step.op in _SPAN_CONTROLS else running
        decisions = turns if step.op == "loop" else running
        flops += turns * (step.token_cost + step.token_pair_cost * route.shape[1])
        flops += decisions * step.token_gate_cost
        depths += turns * len(step.blocks) * (step.part != ATTENTION)
        if step.op in _SPAN_CONTROLS:
            by_row.append(turns.max(1))
        elif step.op in _EXITS:
            before, running = running.max(1), running - next(columns)
            by_row.append(before - running.max(1))
    paths, shared = follow(plan, np.stack(by_row, 1), real.sum(1), positions)
    return paths, (flops.sum(1) + shared).tolist(), depths


def follow(
    plan: Sequence[Step], route: np.ndarray | None, tokens: np.ndarray, positions: Any
) -> tuple[list[list[int]], list[int]]:
    """Each row's path and executed FLOPs. `route` has a row's count for each control op.

    A block is on the path once if either half of it ran.
    """
    columns = iter(() if route is None else route.T)
    running = np.ones(len(tokens), np.int64)
    flops = np.zeros_like(running)
    waiting = np.zeros_like(running)  # Tokens that have left for the head.
    paths: list[list[int]] = [[] for _ in tokens]
    attended: dict[int, Any] = {}  # If the last step was a block's attention, who ran it.
    for step in plan:
        running = running + waiting * (step.op == "head")
        turns = next(columns) if step.op in _SPAN_CONTROLS else running
        decisions = turns if step.op == "loop" else running
        flops += turns * step.cost.at(tokens, positions)
        flops += (step.cap - turns) * step.keys_cost
        flops += decisions * step.gate_cost.at(tokens, positions)
        listed = attended.get(step.blocks[0], 0) if step.part == FEED_FORWARD else 0
        attended = {step.blocks[0]: turns} if step.part == ATTENTION else {}
        for path, count in zip(paths, (turns * (1 - listed)).tolist()):
            path.extend(step.blocks * count)
        if step.op in _EXITS:
            left = next(columns)
            running, waiting = running - left, waiting + left * (step.op == "leave")
    return paths, flops.tolist()
