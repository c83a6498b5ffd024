"""Opens a block so that some tokens take it, while the others stay visible to them."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor, fx

from depthc.compiler import ops
from depthc.compiler.cutting import cut_piece
from depthc.compiler.graphs import descendants, dims, op_name, results
from depthc.compiler.piece import HIDDEN, QUERIES, Piece
from depthc.compiler.tokenwise import holds_tokens, tokenwise_tail
from depthc.errors import PolicyError

Move = Callable[[Tensor], Tensor]


class OpenBlock(ops.Block):
    """Only `mix`, which makes keys and values and attends, runs on every token of a row.

    `query` comes before it, where the queries have a product of their own, and `piece` after it.
    Together those two are five sixths of a BERT block.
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

    def on(self, read: Callable[[str], Tensor], take: Move, spread: Move) -> Tensor:
        """The new stream of the tokens that `take` picks from a grid and `spread` puts in one."""
        queries = self.query and spread(self.query(take(read(HIDDEN)))[0])
        mixed = self.mix(*(queries if n == QUERIES else read(n) for n in self.mix.input_names))
        return self.piece(*map(take, mixed))[0]


def _queries(block: Piece) -> fx.Node | None:
    """The product of the stream alone that is read only to make attention's queries."""
    calls = [n for n in block.graph.nodes if op_name(n) == "scaled_dot_product_attention"]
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
