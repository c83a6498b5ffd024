"""Opens a block so that some tokens take it, while the others stay visible to them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from depthc.compiler import ops
from depthc.compiler.cutting import cut_piece
from depthc.compiler.graphs import arguments, constant_nodes, descendants, dims, op_name, results
from depthc.compiler.patterns import after_join, before_split
from depthc.compiler.piece import HIDDEN, QUERIES, Piece
from depthc.compiler.tokenwise import holds_tokens, tokenwise_nodes, tokenwise_tail
from depthc.errors import PolicyError

Move = Callable[[Tensor], Tensor]
Read = Callable[[str], Tensor]


def tokens_at(grid: Tensor, places: Tensor) -> Tensor:
    """[rows, places, width]. One flat gather moves whole tokens, where `gather` moves numbers."""
    starts = torch.arange(grid.shape[0], device=grid.device).unsqueeze(1) * grid.shape[1]
    picked = grid.flatten(0, 1).index_select(0, (places + starts).flatten())
    return picked.reshape(*places.shape, grid.shape[2])


def _same(tokens: Tensor) -> Tensor:
    return tokens


@dataclass(frozen=True)
class Takers:
    """The tokens that take a block. Each row's lie in its first slots, and fillers follow."""

    places: Tensor  # [rows, slots]: each one's column.
    spread: Move  # From their own layout to a grid.
    to_slots: Move = _same
    from_slots: Move = _same

    def take(self, grid: Tensor) -> Tensor:
        return self.from_slots(tokens_at(grid, self.places))


class FewQueries(nn.Module):
    """A block's attention, for the takers' queries alone."""

    def __init__(self, keys: Piece, heads: int, scale: float | None, mask: str | None) -> None:
        super().__init__()
        self.keys = keys  # Gives keys and values, and treats each token on its own.
        self.heads, self.scale = heads, scale
        self.mask = mask  # A side input, shaped [rows, 1, tokens, tokens].

    def forward(self, read: Read, queries: Tensor, places: Tensor) -> Tensor:
        operands = (queries, *self.keys(read(HIDDEN)))
        query, key, value = (x.unflatten(2, (self.heads, -1)).transpose(1, 2) for x in operands)
        mask = tokens_at(read(self.mask).squeeze(1), places).unsqueeze(1) if self.mask else None
        found = functional.scaled_dot_product_attention(query, key, value, mask, scale=self.scale)
        return found.transpose(1, 2).flatten(2)


class OpenBlock(ops.Block):
    """`mix` makes keys and values and attends, for a whole row. The rest treats each token alone.

    That is `query`, where the queries have a product of their own, and then `piece`. With plain
    attention `few` stands in for `mix`, and a token that passes by only makes keys and values.
    """

    def __init__(self, block: ops.Block) -> None:
        whole, stream = block.piece, block.piece.stream
        tail = tokenwise_tail(whole.graph, dims(stream))
        read = {source for node in tail for source in node.all_input_nodes} - tail - {stream}
        mixed = [stream, *sorted(node for node in read if holds_tokens(node, dims(stream)))]
        names = {node: f"mixed_{n}" if n else HIDDEN for n, node in enumerate(mixed)}
        rest = cut_piece(whole, names, results(whole.graph))
        if results(whole.graph)[0] not in tail or len(rest.input_names) > len(mixed):
            raise PolicyError(
                f"Block {block.index} does not end in work that treats each token on its own, so "
                "its tokens cannot go separate ways. Gate it for whole rows."
            )
        super().__init__(block.index, rest, part=block.part)
        queries = _queries(whole)
        self.query = queries and cut_piece(whole, {stream: HIDDEN}, [queries])
        self.mix = cut_piece(
            whole, {stream: HIDDEN} | ({queries: QUERIES} if queries else {}), mixed
        )
        self.few = queries and _few_queries(whole, queries, mixed)

    def on(self, read: Read, takers: Takers | None = None) -> Tensor:
        """The new stream of the takers, or of everyone."""
        take, spread = (takers.take, takers.spread) if takers else (_same, _same)
        own = take(read(HIDDEN))
        queries: Any = self.query and self.query(own)[0]
        if takers and self.few:
            attended = self.few(read, takers.to_slots(queries), takers.places)
            return self.piece(own, takers.from_slots(attended))[0]
        given = (spread(queries) if n == QUERIES else read(n) for n in self.mix.input_names)
        return self.piece(own, *map(take, self.mix(*given)[1:]))[0]


def _few_queries(block: Piece, queries: fx.Node, mixed: list[fx.Node]) -> FewQueries | None:
    """None if anything else knows a query's place, as a rotation or a bias by distance does."""
    (call,) = _attention_calls(block)
    given, (rows, length, _) = arguments(call), dims(block.stream)
    query, key, value = (before_split(given[name]) for name in ("query", "key", "value"))
    if not (key and value and query is queries and mixed[1:] == [after_join(call)]):
        return None
    keys, mask = cut_piece(block, {block.stream: HIDDEN}, [key, value]), given["attn_mask"]
    alone = constant_nodes(keys.graph) | tokenwise_nodes(keys.graph, dims(block.stream))
    is_plain = set(keys.graph.nodes) - alone == {keys.stream, keys.graph.output_node()}
    is_plain &= dims(query) == dims(key) == dims(value) and not given["is_causal"]
    is_plain &= not mask or (mask.op == "placeholder" and dims(mask) == (rows, 1, length, length))
    heads = dims(given["query"])[1]
    return FewQueries(keys, heads, given["scale"], mask and mask.target) if is_plain else None


def _attention_calls(block: Piece) -> list[fx.Node]:
    return [n for n in block.graph.nodes if op_name(n) == "scaled_dot_product_attention"]


def _queries(block: Piece) -> fx.Node | None:
    """The product of the stream alone that is read only to make attention's queries."""
    calls = _attention_calls(block)
    node = calls[0].all_input_nodes[0] if len(calls) == 1 else block.stream
    while op_name(node) != "linear":
        if not node.all_input_nodes:
            return None
        node = node.all_input_nodes[0]
    before = {n for n in descendants(block.graph, [node]) if n < calls[0]}
    leaks = any(
        user not in before and user is not calls[0]
        for n in before
        for user in n.users
        if op_name(user) != "sym_size"
    )
    if (
        leaks
        or not before.isdisjoint(calls[0].args[1:])
        or not holds_tokens(node, dims(block.stream))
    ):
        return None
    alone = cut_piece(block, {block.stream: HIDDEN}, [node]).input_names == [HIDDEN]
    return node if alone else None
