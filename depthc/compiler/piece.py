"""A Piece is straight-line tensor code with its weights: a block, a gate, a head."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from depthc.compiler.graphs import placeholders, results, value

# The names under which a piece asks for the residual stream and for its padding mask.
HIDDEN = "hidden"
MASK = "mask"
QUERIES = "queries"  # In a block that is opened for some of its tokens.
VISITS = "visits"  # Where the path is an input: 1 for each visit that is on it.


class Piece(fx.GraphModule):
    """An ATen graph that returns a tuple. Its placeholders name the values that it reads."""

    @property
    def input_names(self) -> list[str]:
        return [str(node.target) for node in placeholders(self.graph)]

    @property
    def stream(self) -> fx.Node:
        """The residual stream that the piece reads, or else its first result."""
        inputs = dict(zip(self.input_names, placeholders(self.graph), strict=True))
        return inputs.get(HIDDEN, results(self.graph)[0])

    @property
    def result_types(self) -> list[torch.dtype]:
        return [value(node).dtype for node in results(self.graph)]

    @property
    def weights(self) -> dict[str, torch.Tensor]:
        paths = (str(node.target) for node in self.graph.nodes if node.op == "get_attr")
        return {path: operator.attrgetter(path)(self) for path in paths}

    @property
    def device(self) -> torch.device:
        return self.meta.get("device", torch.device("cpu"))

    def copy_graph(self) -> fx.Graph:
        """A graph to rewrite. `Piece(self, graph)` then makes a piece that shares the weights."""
        graph = fx.Graph()
        graph.output(graph.graph_copy(self.graph, {}))
        return graph

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        # Export writes the device into calls such as arange, so `.to()` must move those too.
        device = fn(torch.empty(0, device=self.device)).device

        def move(argument: Any) -> Any:
            return device if isinstance(argument, torch.device) else argument

        if device != self.device:
            self.meta["device"] = device
            for node in self.graph.nodes:
                node.args = fx.node.map_aggregate(node.args, move)
                node.kwargs = fx.node.map_aggregate(node.kwargs, move)
            self.recompile()
        return super()._apply(fn, recurse)
