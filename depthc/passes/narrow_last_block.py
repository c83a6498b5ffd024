"""When the head reads one position, the last block computes only that one.

Attention still needs every token's keys and values, but the projection and the feed-forward layer
after it, three quarters of a BERT block, then run on one token.
"""

from __future__ import annotations

from dataclasses import dataclass

from torch import fx

from depthc.compiler import ops
from depthc.compiler.graphs import aten, dims, emit, results
from depthc.compiler.piece import HIDDEN, Piece
from depthc.compiler.program import Program
from depthc.compiler.tokenwise import holds_tokens, position_read, tokenwise_tail


@dataclass(frozen=True)
class NarrowLastBlock:
    def __call__(self, program: Program) -> Program:
        position = position_read(program.head.piece)
        if position is None or not program.body or program.routes_tokens:
            return program
        *body, last = program.body
        if isinstance(last, ops.Block):
            last = _narrow(last, position)
        elif isinstance(last, ops.Skip):
            last = last.with_span([*last.body[:-1], _narrow(last.body[-1], position)])
        return program.with_body([*body, last])


def _narrow(block: ops.Block, position: int) -> ops.Block:
    graph = block.piece.copy_graph()
    (result,) = results(graph)
    stream = dims(result)
    tail = tokenwise_tail(graph, stream)
    if result not in tail:
        return block

    narrowed: dict[fx.Node, fx.Node] = {}

    def one_token(node: fx.Node) -> fx.Node:
        if node not in narrowed and holds_tokens(node, stream):
            token = emit(graph, aten.select.int, node, 1, position)
            narrowed[node] = emit(graph, aten.unsqueeze.default, token, 1)
        return narrowed.get(node, node)

    with graph.inserting_before(graph.output_node()):
        for node in sorted(tail):
            args, kwargs = fx.map_arg((node.args, node.kwargs), one_token)
            narrowed[node] = emit(graph, node.target, *args, **kwargs)  # type: ignore[arg-type]
        # Spreading the token over the row keeps the block's shape, so nothing else need change.
        hidden = next(node for node in graph.nodes if node.target == HIDDEN)
        length = emit(graph, aten.sym_size.int, hidden, 1)
        spread = emit(graph, aten.expand.default, narrowed[result], [-1, length, -1])
    graph.output_node().args = ((spread,),)
    graph.eliminate_dead_code()
    return ops.Block(block.index, Piece(block.piece, graph), position, block.part)
