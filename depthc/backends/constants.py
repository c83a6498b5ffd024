"""Work that depends on weights alone is done once, here, and stored as its result."""

from __future__ import annotations

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, fx, nn


class Constants:
    """Equal computations give the same tensor object, so that a shared weight is stored once.

    The steps on the way to a result are not kept: they can be larger than the whole model.
    """

    def __init__(self) -> None:
        self._known: dict[int, Any] = {}
        self._numbers: dict[Hashable, int] = {}
        self._of_node: dict[fx.Node, int] = {}

    @torch.no_grad()
    def evaluate(self, node: fx.Node, owner: nn.Module) -> Any:
        result = self._known[self._number(node, owner)] = self._compute(node, owner, {})
        return result

    def _compute(self, node: fx.Node, owner: nn.Module, steps: dict[int, Any]) -> Any:
        if (number := self._number(node, owner)) in self._known or number in steps:
            return self._known.get(number, steps.get(number))
        args, kwargs = fx.map_arg(
            (node.args, node.kwargs), lambda n: self._compute(n, owner, steps)
        )
        result = node.target(*args, **kwargs)  # type: ignore[operator]
        if not isinstance(result, Tensor):  # Each part of a tuple is asked for in turn.
            self._known[number] = result
        elif len(node.users) > 1:
            steps[number] = result
        return result

    def _number(self, node: fx.Node, owner: nn.Module) -> int:
        """The same for equal computations."""
        if node not in self._of_node:
            if node.op == "get_attr":
                weight = operator.attrgetter(str(node.target))(owner)
                number = self._numbers.setdefault(id(weight), len(self._numbers))
                self._known[number] = weight  # Holding it keeps its id from being used again.
            else:
                inputs = fx.map_arg(
                    (node.args, node.kwargs), lambda n: f"#{self._number(n, owner)}"
                )
                number = self._numbers.setdefault((node.target, repr(inputs)), len(self._numbers))
            self._of_node[node] = number
        return self._of_node[node]
