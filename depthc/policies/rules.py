"""The rules that a policy is made of. Blocks count from 0, and a span includes both ends."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn

from depthc.errors import PolicyError
from depthc.policies.gates import Margin
from depthc.spans import MAX_CHAIN_LENGTH, check_length, format_blocks, parse_blocks

Span = str | int | Iterable[int]


@dataclass(init=False, repr=False)
class Chain:
    """The blocks to run, in order: `Chain([0, 1, 2, 2, 5])` or `Chain("0-3,5,(6-7)x2")`."""

    blocks: list[int]

    def __init__(self, blocks: Span) -> None:
        self.blocks = _blocks(blocks)

    def __repr__(self) -> str:
        return f"Chain({format_blocks(self.blocks)!r})"


@dataclass(init=False)
class Skip:
    """The span runs for the rows that `gate(hidden, mask)` scores above zero."""

    blocks: list[int]
    gate: nn.Module

    def __init__(self, blocks: Span, gate: nn.Module) -> None:
        self.blocks, self.gate = _blocks(blocks), _module(gate, "gate")


@dataclass(init=False)
class Loop:
    """The span runs, and again while `gate(hidden, mask)` is above zero: `cap` turns at most."""

    blocks: list[int]
    gate: nn.Module
    cap: int

    def __init__(self, blocks: Span, gate: nn.Module, cap: int) -> None:
        self.blocks, self.gate = _blocks(blocks), _module(gate, "gate")
        self.cap = _whole(cap, "A loop's cap")


@dataclass(init=False)
class Route:
    """`router(hidden, mask)` scores 0, 1, 2, ... turns of the span, and each row takes its best."""

    blocks: list[int]
    router: nn.Module

    def __init__(self, blocks: Span, router: nn.Module) -> None:
        self.blocks, self.router = _blocks(blocks), _module(router, "router")


@dataclass(init=False)
class Exit:
    """After a block, `head(hidden, mask)` answers; rows with `gate(answer) > threshold` leave.

    The default gate is the lead of the best class over the second.
    """

    after: int
    head: nn.Module
    threshold: float
    gate: nn.Module

    def __init__(
        self, after: int, head: nn.Module, threshold: float, gate: nn.Module | None = None
    ) -> None:
        self.after, self.head = _whole(after, "A block"), _module(head, "head")
        self.gate = Margin() if gate is None else _module(gate, "gate")
        try:
            self.threshold = float(threshold)
        except (TypeError, ValueError, OverflowError):
            self.threshold = math.nan
        if math.isnan(self.threshold):
            raise PolicyError(f"An exit's threshold must be a number; found {threshold!r}.")


Rule = Chain | Skip | Loop | Route | Exit


def _blocks(span: Any) -> list[int]:
    if isinstance(span, str):
        return parse_blocks(span)
    items = span if isinstance(span, Iterable) else [span]
    blocks = [_whole(item, "A block") for item in itertools.islice(items, MAX_CHAIN_LENGTH + 1)]
    check_length(len(blocks))
    if not blocks:
        raise PolicyError("The span or chain is empty; expected at least one block.")
    return blocks


def _whole(number: Any, what: str) -> int:
    try:
        if not isinstance(number, bool) and operator.index(number) >= 0:
            return operator.index(number)
    except TypeError:
        pass
    raise PolicyError(f"{what} must be a whole number, from 0; found {number!r}.")


def _module(module: Any, role: str) -> nn.Module:
    if not isinstance(module, nn.Module):
        raise PolicyError(f"The {role} must be an nn.Module; found {type(module).__name__}.")
    return module
