"""Shapes of code that rewrites look for."""

from __future__ import annotations

from typing import Any

from torch import fx

from depthc.compiler.graphs import dims, op_name


def operands(node: Any, name: str, count: int) -> tuple[Any, ...]:
    """A call's first arguments; all None if it is not such a call, so that matches can chain."""
    fits = op_name(node) == name and len(node.args) >= count and not node.kwargs
    return tuple(node.args[:count]) if fits else (None,) * count


def _swaps_heads_and_tokens(node: fx.Node) -> bool:
    if op_name(node) == "transpose":
        return node.args[1:] in ((1, 2), (2, 1), (-3, -2), (-2, -3))
    return op_name(node) == "permute" and node.args[1] == [0, 2, 1, 3]


def _regroups_features(node: fx.Node) -> bool:
    """A reshape between [rows, tokens, features] and [rows, tokens, heads, size]."""
    if op_name(node) not in ("reshape", "flatten", "unflatten"):
        return False
    before, after = dims(node.all_input_nodes[0]), dims(node)
    return {len(before), len(after)} == {3, 4} and before[:2] == after[:2]


def before_split(heads: fx.Node) -> fx.Node | None:
    if _swaps_heads_and_tokens(heads) and _regroups_features(split := heads.all_input_nodes[0]):
        return split.all_input_nodes[0]
    return None


def after_join(heads: fx.Node) -> fx.Node | None:
    for matches in (_swaps_heads_and_tokens, _regroups_features):
        users = list(heads.users)
        if len(users) != 1 or not matches(users[0]):
            return None
        heads = users[0]
    return heads
