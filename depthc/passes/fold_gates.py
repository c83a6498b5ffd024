"""Removes gates that decide the same for every row."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from depthc.compiler import ops
from depthc.compiler.graphs import (
    dims,
    example_shape,
    op_name,
    placeholders,
    results,
    symbols,
    value,
)
from depthc.compiler.piece import Piece
from depthc.compiler.program import Program
from depthc.spans import check_length


@dataclass(frozen=True)
class FoldConstantGates:
    """The cases:

    1. A span behind a constant gate is written out as many times as it would run.
    2. An exit that no row can take is dropped, unless some gate reads earlier exits.
    3. An exit that every row takes becomes the head, and what follows it is dropped.
    """

    def __call__(self, program: Program) -> Program:
        body: list[ops.Op] = []
        remembered = any(isinstance(op, ops.Exit) and op.history for op in program.body)
        for op in program.body:
            if isinstance(op, ops.SpanControl) and (turns := _constant_turns(op)) is not None:
                body += op.body * turns
                check_length(sum(len(step.blocks) for step in body))
            elif isinstance(op, ops.Exit) and (leaves := _constant_exit(op)) is not None:
                if leaves and not op.per_token:
                    return Program(program.origin, program.embed, body, ops.Head(op.head))
                body += [op] if remembered or leaves else []
            elif isinstance(op, ops.Leave) and (leaves := _constant_exit(op)) is not None:
                if leaves:
                    break
            else:
                body.append(op)
        return program.with_body(body)


def _constant_turns(op: ops.SpanControl) -> int | None:
    score = _constant_result(op.gate)
    if score is None:
        return None
    if isinstance(op, ops.Loop):
        return op.cap if score > 0 else 1
    return int(score.argmax() if isinstance(op, ops.Route) else score > 0)


def _constant_exit(op: ops.Exit | ops.Leave) -> bool | None:
    if math.isinf(op.threshold):
        return op.threshold < 0
    score = _constant_result(op.gate)
    return None if score is None else bool(score > op.threshold)


@torch.no_grad()
def _constant_result(gate: Piece) -> Tensor | None:
    """What the gate gives any row, if it learns nothing from its inputs but the batch size."""
    inputs = placeholders(gate.graph)
    batch = dims(inputs[0])[0]
    informed = set(inputs)
    for node in gate.graph.nodes:
        if not informed.isdisjoint(_informants(node, batch)):
            informed.add(node)
    if results(gate.graph)[0] in informed:
        return None
    blanks = [torch.zeros(example_shape(node), dtype=value(node).dtype) for node in inputs]
    return gate(*blanks)[0][0]


def _informants(node: fx.Node, batch: object) -> list[fx.Node]:
    """The node's inputs, less one that only lends it the batch size or a dtype."""
    name = op_name(node)
    if name == "sym_size" and node.args[1] == 0:
        return []
    fills = name.startswith("new_") or name in ("ones_like", "zeros_like", "full_like")
    if fills and all(symbols(size) <= {batch} for size in dims(node)):
        return node.all_input_nodes[1:]
    return node.all_input_nodes
