"""The block-level IR."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from depthc.compiler.graphs import dims, results
from depthc.compiler.ops import Block, Bridge, Control, Embed, Head, Op, ReadPath, SpanControl
from depthc.compiler.printer import format_program
from depthc.runtime.signature import Signature


@dataclass(frozen=True)
class Origin:
    """What a Program was captured from."""

    stack: str  # Several have commas between them.
    block_count: int
    example: Mapping[str, Tensor]  # A padded batch that the model takes, for checks.
    generates: bool = False  # Whether it is a causal language model that can take a cache.


class Program(fx.GraphModule):
    """A straight line of ops: the embedding, the body, the head.

    Calling it interprets it: `program(inputs)` gives the final State. It is differentiable, and
    never changed: a pass makes a new Program that shares the old one's ops and weights.
    """

    def __init__(self, origin: Origin, embed: Embed, body: Sequence[Op], head: Head) -> None:
        graph = fx.Graph()
        state = graph.call_module("embed", (graph.placeholder("inputs"),))
        names: dict[Op, str] = {head: "head"}
        for op in [*body, head]:
            name = names.setdefault(op, f"{type(op).__name__.lower()}_{len(names)}")
            state = graph.call_module(name, (state,))
        graph.output(state)
        super().__init__({"embed": embed} | {name: op for op, name in names.items()}, graph)
        self.origin = origin

    embed: Embed
    head: Head

    @property
    def signature(self) -> Signature:
        return self.embed.signature

    @property
    def body(self) -> list[Op]:
        """The ops between the embedding and the head, in order."""
        calls = [node for node in self.graph.nodes if node.op == "call_module"]
        return [getattr(self, node.target) for node in calls[1:-1]]

    @property
    def bridges(self) -> list[Bridge]:
        """Those between stacks."""
        return [op for op in self.body if isinstance(op, Bridge) and op.stack]

    @property
    def plain_blocks(self) -> list[Block]:
        return [op for op in self.body if isinstance(op, Block)]

    @property
    def leads(self) -> list[Embed | Bridge]:
        """What makes the stream and the side inputs of each stack."""
        return [self.embed, *self.bridges]

    def stream_at(self, block: int) -> fx.Node:
        lead = self.leads[sum(bridge.first <= block for bridge in self.bridges)]
        return results(lead.piece.graph)[0]

    def width_at(self, block: int) -> int:
        """A token's features, or a pixel's channels."""
        shape = dims(self.stream_at(block))
        return shape[1 if len(shape) == 4 else -1]

    @property
    def sides(self) -> dict[str, fx.Node]:
        made = (zip(o.row_axes, results(o.piece.graph)[1:], strict=True) for o in self.leads)
        return dict(itertools.chain(*made))

    @property
    def routes_tokens(self) -> bool:
        """Whether it is no language model, and its tokens take routes of their own."""
        by_token = any(isinstance(op, Control) and op.per_token for op in self.body)
        return by_token and not self.origin.generates

    @property
    def routes_by_prompt(self) -> bool:
        by_row = any(isinstance(op, SpanControl) and not op.per_token for op in self.body)
        return by_row and self.sweeps is None

    @property
    def sweeps(self) -> int | None:
        """Where the path is an input, how many rising runs it may have."""
        return next((op.sweeps for op in self.body if isinstance(op, ReadPath)), None)

    def tensors(self, feed: Mapping[str, Any]) -> dict[str, Tensor]:
        """Arrays as the inputs that it takes, on its device."""
        device = self.embed.piece.device
        return {name: torch.tensor(array, device=device) for name, array in feed.items()}

    def with_body(self, body: Sequence[Op]) -> Program:
        return Program(self.origin, self.embed, body, self.head)

    def __str__(self) -> str:
        return format_program(self.embed, self.body)
