"""The rules that a policy is made of. Blocks count from 0, and a span includes both ends."""

from __future__ import annotations

import contextlib
import itertools
import math
import numbers
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from depthc.errors import PolicyError
from depthc.policies.gates import Margin
from depthc.runtime.plan import PARTS
from depthc.spans import MAX_CHAIN_LENGTH, check_length, format_blocks, parse_blocks

Span = str | int | Iterable[int]

LEAST_KEPT = 0.01
EMBEDDING = -1  # As the block that an exit follows.


@dataclass(init=False, repr=False)
class Chain:
    """The blocks to run, in order: `Chain([0, 1, 2, 2, 5])` or `Chain("0-3,5,(6-7)x2")`."""

    blocks: list[int]

    def __init__(self, blocks: Span) -> None:
        self.blocks = _blocks(blocks)

    def __repr__(self) -> str:
        return f"Chain({format_blocks(self.blocks)!r})"


@dataclass(init=False)
class AnyPath:
    """The path is an input of each call. It may turn back, or repeat a block, `returns` times."""

    returns: int

    def __init__(self, returns: int = 4) -> None:
        self.returns = _whole(returns, "The number of returns")


@dataclass(init=False)
class Parallel:
    """Every block of the span reads the same stream, and their results are averaged."""

    blocks: list[int]

    def __init__(self, blocks: Span) -> None:
        self.blocks = _blocks(blocks)


@dataclass(init=False)
class Skip:
    """The span runs for the rows that `gate(hidden, mask)` scores above zero.

    With a `part`, "attention" or "feed_forward", the gate sits on that half of one block.

    With `per_token` the gate sees each token as a row, and each takes its own route. Those that
    pass by stay visible to the others. Without it, a language model's prompt fixes the route.
    With `keep`, that share of a row's tokens runs the span: those that score highest.
    """

    blocks: list[int]
    gate: nn.Module
    part: str | None
    per_token: bool
    keep: float | None

    def __init__(
        self,
        blocks: Span,
        gate: nn.Module,
        part: str | None = None,
        per_token: bool = False,
        keep: float | None = None,
    ) -> None:
        self.per_token = bool(per_token) or keep is not None
        self.keep = None if keep is None else _kept(keep)
        self.blocks, self.gate, self.part = _blocks(blocks), _module(gate, "gate"), part
        if part is not None and (part not in PARTS or len(self.blocks) != 1):
            raise PolicyError(
                f"A part is {' or '.join(map(repr, PARTS))} of one block; found {part!r} of "
                f"{format_blocks(self.blocks)}."
            )


@dataclass(init=False)
class Loop:
    """The span runs, and again while `gate(hidden, mask)` is above zero: `cap` turns at most.

    `per_token` is as for a Skip. With `keep`, that share of each turn's tokens takes the next.
    """

    blocks: list[int]
    gate: nn.Module
    cap: int
    per_token: bool
    keep: float | None

    def __init__(
        self,
        blocks: Span,
        gate: nn.Module,
        cap: int,
        per_token: bool = False,
        keep: float | None = None,
    ) -> None:
        self.per_token = bool(per_token) or keep is not None
        self.keep = None if keep is None else _kept(keep)
        self.blocks, self.gate = _blocks(blocks), _module(gate, "gate")
        self.cap = _whole(cap, "A loop's cap")


@dataclass(init=False)
class Route:
    """`router(hidden, mask)` scores 0, 1, 2, ... turns of the span, and each row takes its best."""

    blocks: list[int]
    router: nn.Module
    per_token: bool

    def __init__(self, blocks: Span, router: nn.Module, per_token: bool = False) -> None:
        self.per_token = bool(per_token)
        self.blocks, self.router = _blocks(blocks), _module(router, "router")


@dataclass(init=False)
class Exit:
    """After a block, `head(hidden, mask)` answers; rows with `gate(answer) > threshold` leave.

    The default gate is the lead of the best class over the second. `after=-1` is before block 0.
    With a `history`, the gate gets that many earlier exits' answers too, latest first.

    With `per_token` each token is a row to both, and one that leaves stays visible to the others.
    With no `head`, tokens with `gate(hidden, mask) > threshold` leave, and the model's own head
    reads them as they are then. A language model's exits are all of that kind.
    """

    after: int
    head: nn.Module | None
    threshold: float
    gate: nn.Module
    history: int
    per_token: bool

    def __init__(
        self,
        after: int,
        head: nn.Module | None,
        threshold: float,
        gate: nn.Module | None = None,
        history: int = 0,
        per_token: bool = False,
    ) -> None:
        self.per_token = bool(per_token) or head is None
        self.after = EMBEDDING if after == EMBEDDING else _whole(after, "A block")
        self.head = None if head is None else _module(head, "head")
        self.history = _whole(history, "An exit's history")
        if head is None and (gate is None or self.history):
            raise PolicyError("An exit with no head needs a gate, and can have no history.")
        check_length(self.history)
        self.gate = Margin() if gate is None else _module(gate, "gate")
        self.threshold = _threshold(threshold)


@dataclass(init=False)
class Merge:
    """Similar tokens share one trip through the span, and each gets its group's result.

    `keep` is the share of a row's tokens that is left in the last block, reached in equal steps.
    Or it is a list, with the share for each block. A row's first token always stays apart.

    Where the head reads that token alone, `focus` is how far its attention decides which tokens
    matter, against the size of their groups. It too is one number, or one for each block.
    """

    blocks: list[int]
    keep: list[float]
    focus: list[float]

    def __init__(
        self, blocks: Span, keep: float | Iterable[float], focus: float | Iterable[float] = 1
    ) -> None:
        self.blocks, count = (found := _blocks(blocks)), len(found)
        self.focus = _focus(focus, count)
        if isinstance(keep, Iterable):
            self.keep = list(map(_kept, itertools.islice(keep, count + 1)))
        else:
            self.keep = [_kept(keep) ** (step / count) for step in range(1, count + 1)]
        if len(self.keep) != count or self.keep != sorted(self.keep, reverse=True):
            raise PolicyError(
                f"A Merge of {count} blocks keeps one share, or {count} that never rise; found "
                f"{self.keep}."
            )


@dataclass(init=False)
class Retry:
    """The other rules make a cheap pass. Rows that it leaves unsure start again, with every block.

    A row is sure if `gate(answer) > threshold`. The default gate is as for an Exit.
    """

    threshold: float
    gate: nn.Module

    def __init__(self, threshold: float, gate: nn.Module | None = None) -> None:
        self.threshold = _threshold(threshold)
        self.gate = Margin() if gate is None else _module(gate, "gate")


@dataclass(init=False, repr=False, eq=False)
class Weights:
    """Tensors that take the place of the model's own, by their names in its state_dict."""

    tensors: dict[str, Tensor]

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        values = tensors.values() if isinstance(tensors, Mapping) else [None]
        if not all(isinstance(tensor, Tensor) for tensor in values):
            raise PolicyError("Weights takes a dict from the names of weights to tensors.")
        self.tensors = dict(tensors)

    def __repr__(self) -> str:
        return f"Weights({len(self.tensors)} tensors)"


Rule = Chain | AnyPath | Parallel | Skip | Loop | Route | Exit | Merge | Retry | Weights


def modules_of(rule: Rule) -> list[nn.Module]:
    """The rule's gate, head or router."""
    return [item for item in vars(rule).values() if isinstance(item, nn.Module)]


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


def _kept(share: Any) -> float:
    if not isinstance(share, numbers.Real) or not LEAST_KEPT <= float(share) <= 1:
        raise PolicyError(f"keep must be a share from {LEAST_KEPT} to 1; found {share!r}.")
    return float(share)


def _focus(given: Any, count: int) -> list[float]:
    found = (
        [*itertools.islice(given, count + 1)] if isinstance(given, Iterable) else [given] * count
    )
    if len(found) != count or not all(
        isinstance(x, numbers.Real) and 0 < float(x) <= 1 for x in found
    ):
        raise PolicyError(
            f"focus must be above 0 and at most 1, once or for each of {count} blocks; found "
            f"{found}."
        )
    return list(map(float, found))


def _threshold(given: Any) -> float:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if not math.isnan(float(given)):
            return float(given)
    raise PolicyError(f"A threshold must be a number; found {given!r}.")
