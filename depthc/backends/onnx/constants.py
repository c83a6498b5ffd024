"""Work that depends on weights alone is done once, here, and stored as its result."""

from __future__ import annotations

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, fx, nn


class Constants:
    """Equal computations give the same tensor object, so that a shared weight is stored once."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Any] = {}

    @torch.no_grad()
    def evaluate(self, node: fx.Node, owner: nn.Module) -> Any:
        if node.op == "get_attr":
            weight = operator.attrgetter(str(node.target))(owner)
            # Holding every tensor keeps its id from being used again.
            return self._known.setdefault(id(weight), weight)
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda n: self.evaluate(n, owner))
        key = (node.target, repr(fx.node.map_aggregate((args, kwargs), _by_identity)))
        if key not in self._known:
            self._known[key] = node.target(*args, **kwargs)  # type: ignore[operator]
        return self._known[key]


def _by_identity(item: Any) -> Any:
    return ("tensor", id(item)) if isinstance(item, Tensor) else item
