"""The small pieces that join a model's own into stages. Traced, so that every engine has them."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from depthc.compiler import graphs, ops
from depthc.compiler.attention import Attention
from depthc.compiler.cutting import cut
from depthc.compiler.graphs import aten, emit, placeholders, results
from depthc.compiler.piece import Piece
from depthc.compiler.tracing import trace

_ROWS, _LENGTH, _PAST = 3, 5, 7  # Any sizes will do, if they differ.


def with_mask(embed: ops.Embed) -> Piece:
    """The embedding, with the padding mask as its last result."""
    graph, padding = embed.piece.copy_graph(), embed.signature.padding
    inputs = dict(
        zip((spec.name for spec in embed.signature.inputs), placeholders(graph), strict=True)
    )
    with graph.inserting_before(graph.output_node()):
        if padding is None:
            mask = graphs.all_real(graph, results(graph)[0])
        else:
            mask = emit(graph, aten.ne.Scalar, inputs[padding.input], padding.value)
    graph.output_node().args = ((*results(graph), mask),)
    return Piece(embed.piece, graph)


def unspread(narrowed: Piece) -> Piece:
    """A block that ends on one position, giving just that one."""
    graph = narrowed.copy_graph()
    graph.output_node().args = ((results(graph)[0].args[0],),)
    graph.eliminate_dead_code()
    return Piece(narrowed, graph)


@functools.cache
def to_grid(width: int) -> Piece:
    """From [tokens, 1, width], the tokens at [rows, columns] of places."""

    def pick(hidden: Tensor, places: Tensor) -> tuple[Tensor, ...]:
        picked = hidden.index_select(0, places.flatten())
        return (picked.reshape(*places.shape, width),)

    places = torch.zeros(_ROWS, _LENGTH, dtype=torch.int32)
    return _traced(pick, (torch.zeros(_PAST, 1, width), []), (places, [1]))


@functools.cache
def as_tokens() -> Piece:
    """From [rows, length, width] to [tokens, 1, width]."""
    grid = torch.zeros(_ROWS, _LENGTH, _PAST)
    return _traced(lambda x: (x.reshape(-1, 1, x.shape[2]),), (grid, [1, 2]))


@functools.cache
def as_grid() -> Piece:
    """Back again, for a mask of [rows, length]."""
    tokens, mask = torch.zeros(_ROWS * _LENGTH, 1, _PAST), torch.ones(_ROWS, _LENGTH).bool()
    return _traced(lambda x, m: (x.reshape(*m.shape, x.shape[2]),), (tokens, [2]), (mask, [1]))


@functools.cache
def blank(width: int) -> Piece:
    """Zeros of that width, for as many tokens."""
    tokens = torch.zeros(_ROWS, 1, _PAST)
    return _traced(lambda x: (x.new_zeros(x.shape[0], 1, width),), (tokens, [2]))


@functools.cache
def all_real(width: int) -> Piece:
    """The mask that a gate gets for rows of one token."""
    hidden = torch.zeros(_ROWS, 1, width)
    return _traced(lambda x: (x.new_ones(x.shape[:2], dtype=torch.bool),), (hidden, []))


@functools.cache
def in_view(attention: Attention) -> Piece:
    """Which entries each query sees. The queries that share a key head lie end to end."""

    def seen(positions: Tensor, earlier: Tensor) -> tuple[Tensor, ...]:
        queries = positions.repeat(1, attention.heads // attention.key_heads)
        back = queries[:, None, :, None] - torch.cat([earlier, positions], 1)[:, None, None]
        return ((back >= 0) & (back < attention.window) if attention.window else back >= 0,)

    return _traced(
        seen, *((torch.zeros(_ROWS, n, dtype=torch.int32), [1]) for n in (_LENGTH, _PAST))
    )


@functools.cache
def entries(attention: Attention) -> Piece:
    """From keys and values by token, the cache's new [length, rows, 2, heads, size]."""

    def join(keys: Tensor, values: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
        both = torch.cat([keys, values], 1).reshape(*positions.shape, 2, *keys.shape[1::2])
        return (both.transpose(0, 1),)

    keys = [torch.zeros(_ROWS * _LENGTH, attention.key_heads, 1, attention.size) for _ in range(2)]
    positions = torch.zeros(_ROWS, _LENGTH, dtype=torch.int32)
    return _traced(join, (keys[0], []), (keys[1], []), (positions, [1]))


@functools.cache
def attending(attention: Attention) -> Piece:
    """From and to [tokens, heads, 1, size]."""
    heads, key_heads, size = attention.heads, attention.key_heads, attention.size

    def attend(queries: Tensor, past: Tensor, new: Tensor, seen: Tensor) -> tuple[Tensor, ...]:
        keys, values = torch.cat([past, new]).permute(2, 1, 3, 0, 4).unbind()
        length, rows = new.shape[:2]
        grid = queries.reshape(rows, length, heads, size).transpose(1, 2)
        grid = grid.reshape(rows, key_heads, -1, size)
        found = functional.scaled_dot_product_attention(
            grid, keys, values, seen, scale=attention.scale
        )
        return (
            found.reshape(rows, heads, length, size).transpose(1, 2).reshape(-1, heads, 1, size),
        )

    past, new = (torch.zeros(n, _ROWS, 2, key_heads, size) for n in (_PAST, _LENGTH))
    seen = torch.ones(_ROWS, 1, _LENGTH * heads // key_heads, _PAST + _LENGTH, dtype=torch.bool)
    queries = torch.zeros(_ROWS * _LENGTH, heads, 1, size)
    return _traced(attend, (queries, []), (past, [1]), (new, [1]), (seen, [2, 3]))


class _Function(nn.Module):
    def __init__(self, function: Callable[..., tuple[Tensor, ...]]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return self.function(*tensors)


def _traced(
    function: Callable[..., tuple[Tensor, ...]], *inputs: tuple[Tensor, list[int]]
) -> Piece:
    """Each input comes with the axes that vary besides its first."""
    tensors, free_axes = zip(*inputs, strict=True)
    traced = trace(_Function(function), tensors, free_axes)
    names = {node: f"x{number}" for number, node in enumerate(traced.inputs)}
    return cut(traced, names, results(traced.graph))
