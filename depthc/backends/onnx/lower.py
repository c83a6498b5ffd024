"""Lowers a whole Program: the embedding, then one segment for each exit, then the head.

Segments follow each other, each in an If that asks whether any row is left. Nesting them instead
would pass protobuf's depth limit at about thirty exits.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnx_ir.tensor_adapters import from_torch_dtype
from torch import fx

from depthc.backends.onnx.control import Stream, lower_span
from depthc.backends.onnx.decoder.blockwise import quantize_blockwise
from depthc.backends.onnx.decoder.importance import channel_importance
from depthc.backends.onnx.decoder.program import lower_decoder
from depthc.backends.onnx.grid import Grid
from depthc.backends.onnx.pack import pack
from depthc.backends.onnx.path import read_path
from depthc.backends.onnx.pieces import PieceLowering
from depthc.backends.onnx.quantize import quantize
from depthc.backends.onnx.rows import Batch, Rows, batch_zeros
from depthc.backends.onnx.scope import CONTRIB, IR_VERSION, OPSET, Scope
from depthc.compiler import ops
from depthc.compiler.fixed import FixedRouting
from depthc.compiler.graphs import dims, results, value
from depthc.compiler.piece import MASK, VISITS
from depthc.compiler.program import Program
from depthc.runtime.manifest import MODEL_FILE, WEIGHTS_FILE
from depthc.runtime.signature import ROUTE_OUTPUT, WATCH_OUTPUT


def packs(program: Program) -> bool:
    """Whether the lowered program leaves padding out of its tokenwise work."""
    if program.routes_tokens:
        return True
    padding = program.signature.padding
    length_varies = program.signature.length_input is not None
    # A language model's stream never has padding, and a bridge lays its own out anew.
    as_given = not (program.origin.generates or program.bridges)
    return padding is not None and padding.ignored and length_varies and as_given


def write_model(program: Program, folder: Path, precision: str) -> None:
    ir.save(lower(program, precision), folder / MODEL_FILE, external_data=WEIGHTS_FILE)


def lower(program: Program, precision: str) -> ir.Model:
    scope = Scope()
    pieces = PieceLowering(packed=packs(program), quantize=_quantizer(program, precision))
    (lower_decoder if program.origin.generates else _lower_rows)(program, scope, pieces)
    scope.graph.opset_imports.update({"": OPSET, CONTRIB: 1})
    model = ir.Model(scope.graph, ir_version=IR_VERSION, producer_name="depthc")
    return RemoveUnusedNodesPass()(model).model


def _quantizer(program: Program, precision: str) -> Callable[[fx.Graph], None] | None:
    if precision == "fp32":
        return None
    if program.origin.generates:
        bits = int(precision.removeprefix("int"))
        importance = channel_importance(program) if bits == 4 else {}
        return functools.partial(quantize_blockwise, bits=bits, importance=importance)
    return quantize


def _lower_rows(program: Program, scope: Scope, pieces: PieceLowering) -> None:
    stream = _embed(program, scope, pieces)
    if program.routes_tokens:
        grid = Grid(stream)
        for op in program.body:
            grid.take(op)
        answers, route = grid.finish(program.head.piece)
        _declare_outputs(program, scope, _Progress(answers))
        scope.output(ROUTE_OUTPUT, route, ir.DataType.INT64, ["batch", None, len(grid.route)])
        return
    first, *later = _segments([*program.body, program.head])
    done = _segment(first, stream, [])
    for segment in later:
        done = _guarded_segment(segment, stream, done)
    _declare_outputs(program, scope, done)


@dataclass
class _Progress:
    """What the segments so far have made."""

    answers: list[ir.Value] = field(default_factory=list)
    route: list[ir.Value] = field(default_factory=list)
    watched: list[ir.Value] = field(default_factory=list)
    remaining: list[ir.Value] = field(default_factory=list)  # The stream and ids of rows left.
    batch: Batch | None = None  # With what the bridges have added.
    history: list[list[ir.Value]] = field(default_factory=list)  # Earlier `answers`, latest first.


def _embed(program: Program, scope: Scope, pieces: PieceLowering) -> Stream:
    signature, embed = program.signature, program.embed
    inputs = {
        spec.name: ir.val(
            spec.name,
            ir.DataType.from_numpy(np.dtype(spec.dtype)),
            ["batch", *(axis.name or axis.low for axis in spec.axes)],
        )
        for spec in signature.inputs
    }
    scope.graph.inputs.extend(inputs.values())
    by_position = dict(zip(embed.piece.input_names, inputs.values(), strict=True))
    hidden, *sides = pieces.call(scope, embed.piece, by_position.__getitem__, "embed")

    if signature.padding is None:
        mask = scope.op("Expand", True, scope.op("Shape", hidden, end=2))
    else:
        mask = scope.op("Cast", inputs[signature.padding.input], to=ir.DataType.BOOL)
        mask = scope.op("Not", mask) if signature.padding.value else mask
    named = dict(zip(embed.row_axes, sides, strict=True))
    for read in (op for op in program.body if isinstance(op, ops.ReadPath)):
        named[VISITS] = read_path(read, scope, scope.op("Shape", mask, end=1))
    batch = Batch(named | {MASK: mask}, {**embed.row_axes, MASK: 0, VISITS: 0})
    if not pieces.packed:
        return Stream(pieces, scope, Rows(batch, scope), hidden)
    rows = Rows(batch.keeping(mask) if program.routes_tokens else batch.with_packing(scope), scope)
    return Stream(pieces, scope, rows, pack(scope, hidden, rows.tokens))


def _segments(steps: Sequence[ops.Op]) -> Iterator[Sequence[ops.Op]]:
    start = 0
    for end, op in enumerate(steps, start=1):
        if isinstance(op, ops.Exit | ops.Head):
            yield steps[start:end]
            start = end


def _segment(steps: Sequence[ops.Op], stream: Stream, history: list[list[ir.Value]]) -> _Progress:
    """Ops up to an exit or the head. `history` has the batch's answers after each earlier exit."""
    scope, rows = stream.scope, stream.rows
    done = _Progress()

    def answered(own: list[ir.Value]) -> list[ir.Value]:
        return list(map(rows.answer, history[0], own)) if history else own

    for op in steps:
        match op:
            case ops.Bridge():
                stream = stream.across(op)
            case ops.Block() | FixedRouting():
                stream = stream.through([op])
            case ops.Parallel():
                stream = stream.side_by_side(op.body)
            case ops.SpanControl():
                stream, turns = lower_span(op, stream)
                done.route.append(rows.spread(turns))
            case ops.Watch():
                done.watched += stream.call(op.head, "watch")
            case ops.Head():
                done.answers = answered(stream.call(op.piece, "head"))
            case ops.Exit():
                # Every running row gets this answer. Those that stay have it replaced later.
                early, leaves = _exit_decision(op, stream, history)
                done.answers = answered(early)
                done.route.append(rows.spread(scope.op("Cast", leaves, to=ir.DataType.INT64)))
                staying = stream.rows.choose(scope, scope.op("Not", leaves))
                done.remaining = [staying.take(stream.hidden), staying.ids]
    done.batch = stream.rows.batch
    return done


def _exit_decision(
    op: ops.Exit, stream: Stream, history: list[list[ir.Value]]
) -> tuple[list[ir.Value], ir.Value]:
    answers = stream.call(op.head, "exit")
    earlier = [stream.rows.of_batch(past[0]) for past in history[: op.history]]
    inputs = dict(zip(op.gate.input_names, answers + earlier, strict=True))
    (score,) = stream.pieces.call(stream.scope, op.gate, inputs.__getitem__, "gate")
    return answers, stream.scope.op("Greater", score, np.float32(op.threshold))


def _guarded_segment(steps: Sequence[ops.Op], start: Stream, before: _Progress) -> _Progress:
    """A segment after an exit, which runs only if a row is left."""
    history = [earlier := before.answers, *before.history]
    hidden, ids = before.remaining
    scope, batch = start.scope, before.batch or start.rows.batch
    controls = sum(isinstance(op, ops.Control) for op in steps)

    def run(inner: Scope) -> list[ir.Value]:
        stream = Stream(start.pieces, inner, Rows(batch, inner, ids), hidden)
        done = _segment(steps, stream, history)
        return [*done.answers, *done.route, *done.remaining]

    def pass_on(inner: Scope) -> list[ir.Value]:
        remaining = before.remaining if isinstance(steps[-1], ops.Exit) else []
        return [*earlier, *[batch_zeros(batch, inner)] * controls, *remaining]

    any_left = scope.op("Cast", scope.op("Size", ids), to=ir.DataType.BOOL)
    found = scope.if_(any_left, run, pass_on)
    answers, rest = found[: len(earlier)], found[len(earlier) :]
    route = before.route + rest[:controls]
    return _Progress(answers, route, before.watched, rest[controls:], batch, history)


def _declare_outputs(program: Program, scope: Scope, done: _Progress) -> None:
    def declare(name: str, result: ir.Value, dtype: ir.DataType, shape: list[Any]) -> None:
        scope.output(name, scope.op("Identity", result), dtype, shape)

    head = program.head.piece
    rows = dims(head.stream)[0]
    outputs = zip(program.signature.outputs, done.answers, results(head.graph), strict=True)
    for name, answer, node in outputs:
        shape = [n if isinstance(n, int) else "batch" if n == rows else None for n in dims(node)]
        declare(name, answer, from_torch_dtype(value(node).dtype), shape)
    if done.route:
        flat = scope.op("Concat", *done.route, axis=0)
        route = scope.op("Transpose", scope.op("Reshape", flat, [len(done.route), -1]))
        declare(ROUTE_OUTPUT, route, ir.DataType.INT64, ["batch", len(done.route)])
    for index, seen in enumerate(done.watched):
        declare(WATCH_OUTPUT.format(index), seen, ir.DataType.FLOAT, ["batch", None])
