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
        self._known: dict[Hashable, Any] = {}

    @torch.no_grad()
    def evaluate(self, node: fx.Node, owner: nn.Module, keep: bool = True) -> Any:
        key = self._key(node, owner)
        if key in self._known:
            return self._known[key]
        args, kwargs = fx.map_arg(
            (node.args, node.kwargs), lambda n: self.evaluate(n, owner, False)
        )
        result = node.target(*args, **kwargs)  # type: ignore[operator]
        if keep or not isinstance(result, Tensor):  # Each part of a tuple is asked for in turn.
            self._known[key] = result
        return result

    def _key(self, node: fx.Node, owner: nn.Module) -> Any:
        if node.op != "get_attr":
            inputs = fx.map_arg((node.args, node.kwargs), lambda n: self._key(n, owner))
            return node.target, repr(inputs)
        weight = operator.attrgetter(str(node.target))(owner)
        key = "weight", id(weight)
        self._known[key] = weight  # Holding it keeps its id from being used again.
        return key
