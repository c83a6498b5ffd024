"""The whole program as one graph, for one row or one token, with its decisions in If and Loop.

TensorRT cannot build an If or a Loop inside an If. So a row that has left is carried on by a flag.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from depthc.backends.onnx.portable.maker import OnnxMaker, typed
from depthc.backends.onnx.scope import Scope
from depthc.backends.staged.pieces import Pieces
from depthc.backends.staged.plan import in_runs
from depthc.backends.staged.token_writer import TokenWriter
from depthc.backends.staged.writer import Writer
from depthc.compiler import ops
from depthc.runtime.staged import schedule as names

_INT32 = ir.DataType.INT32
_SCALAR = np.zeros(0, np.int64)  # As a shape.


class Single:
    def __init__(self, pieces: Pieces, maker: OnnxMaker) -> None:
        self.program, self.maker, self.op = pieces.program, maker, maker.scope.op
        self.writer = pieces.writer(maker)
        self.here: ir.Value | None = None  # After an exit: whether the row has not left.
        self.route: list[ir.Value] = []
        self.earlier: list[ir.Value] = []

    def write(self) -> dict[str, ir.Value]:
        writer, generates = self.writer, self.program.origin.generates
        writer.embed()
        items = in_runs(self.program.body)
        last = items.pop() if items and isinstance(items[-1], tuple) and not generates else ()
        for item in items:
            if isinstance(item, tuple):
                self._turn(item, self.here)
            else:
                self.route.append(
                    self._span(item) if isinstance(item, ops.SpanControl) else self._exit(item)
                )
        self._if(None if generates else self.here, lambda inner: self._finish(inner, last))
        if self.route:
            counts = (self.op("Reshape", count, [1]) for count in self.route)
            writer.give(names.ROUTE, typed(self.op("Concat", *counts, axis=0), torch.int32))
        wanted = (names.OUTPUT.format(""), names.NEW.format(""), names.ROUTE)
        return {name: found for name, found in writer.values.items() if name.startswith(wanted)}

    def _finish(self, writer: Writer, last: Any) -> None:
        writer.head_follows = True
        writer.through(last, None)
        writer.results.clear()  # The stream goes no further.
        writer.read([self.program.head], None)

    def _span(self, op: ops.SpanControl) -> ir.Value:
        generates, loops = self.program.origin.generates, isinstance(op, ops.Loop)
        wanted: ir.Value | None
        if generates and not op.per_token:
            wanted = self.op(
                "Reshape",
                self.op("Gather", self.writer.get(names.GIVEN_ROUTE), len(self.route), axis=1),
                _SCALAR,
            )
        else:
            wanted = None if loops else self._choice(op)

        def goes_on(writer: Any, taken: ir.Value) -> ir.Value:
            scope = writer.maker.scope
            return _above(writer, op, 0) if wanted is None else scope.op("Less", taken, wanted)

        taken = self.maker.scope.value(np.int32(0))
        going = self.here if wanted is None else self._still_here(goes_on(self.writer, taken))
        if op.cap > 1 and not generates:  # A language model's turns each have their own slots.
            return self._loop(op, going, goes_on)
        for turn in range(1, 1 + op.cap):
            self._turn(op.body, going)
            taken = self.op("Add", taken, np.int32(1) if going is None else self._count(going))
            if turn < op.cap:
                again = goes_on(self.writer, taken)
                going = again if going is None else self.op("And", going, again)
        return taken

    def _loop(
        self, op: ops.SpanControl, going: ir.Value | None, goes_on: Callable[..., ir.Value]
    ) -> ir.Value:
        hidden, stream = self.writer.get(names.HIDDEN), self.writer.pieces.stream

        def turn(scope: Scope, _: ir.Value, carried: ir.Value, taken: ir.Value) -> list[ir.Value]:
            inner = self.writer.within(self.maker.within(scope))
            inner.give(names.HIDDEN, carried)
            inner.through(op.body, None)
            taken = scope.op("Add", taken, np.int32(1))
            return [goes_on(inner, taken), inner.get(names.HIDDEN), taken]

        carried: Any = [(hidden, hidden.dtype), (np.int32(0), _INT32)]
        hidden, taken = self.maker.scope.loop(op.cap, carried, turn, going or True)
        self.writer.give(names.HIDDEN, typed(hidden, stream))
        return taken

    def _choice(self, op: ops.SpanControl) -> ir.Value:
        if isinstance(op, ops.Skip):
            return self._count(_above(self.writer, op, 0))
        self.writer.read([op], None)
        best = self.op("ArgMax", self.writer.get(names.SCORES), axis=1, keepdims=0)
        return self._count(self.op("Reshape", best, _SCALAR))

    def _exit(self, op: Any) -> ir.Value:
        writer = self.writer
        if isinstance(op, ops.Exit):
            writer.values.update((names.EARLIER.format(n), a) for n, a in enumerate(self.earlier))
            # What a row that has left keeps, in place of an earlier gate's scores.
            writer.values[names.SCORES] = self.maker.scope.value(np.zeros((1, 1), np.float32))
            self._if(self.here, lambda inner: inner.read([op], None))
            self.earlier.insert(0, writer.get(names.OUTPUT.format(0)))
        leaves = self._still_here(_above(writer, op, op.threshold, isinstance(op, ops.Exit)))
        self.here = self._still_here(self.op("Not", leaves))
        return self._count(leaves)

    def _turn(self, body: Sequence[ops.Op], going: ir.Value | None) -> None:
        position = getattr(body[-1], "position", None)
        is_bare = position in (0, -1)  # Then both branches give the head just its token.

        def run(writer: Writer) -> None:
            writer.head_follows = is_bare
            writer.through(body, None)

        def pass_by(writer: Writer) -> None:
            writer.leave_keys(body)
            if is_bare:
                writer.give(
                    names.HIDDEN, writer.maker.take(writer.get(names.HIDDEN), [position], 1)
                )

        self._if(going, run, pass_by)

    def _if(
        self,
        condition: ir.Value | None,
        then: Callable[[Writer], None],
        otherwise: Callable[[Writer], None] = lambda _: None,
    ) -> None:
        if condition is None:
            return then(self.writer)
        branches: list[Writer] = []

        def branch(write: Callable[[Writer], None], scope: Scope) -> list[ir.Value]:
            branches.append(self.writer.within(self.maker.within(scope)))
            write(branches[-1])
            return [branches[-1].get(name) for name in dict.fromkeys(branches[0].results)]

        found = self.maker.scope.if_(
            condition, lambda s: branch(then, s), lambda s: branch(otherwise, s)
        )
        for name, result in zip(dict.fromkeys(branches[0].results), found, strict=True):
            self.writer.give(name, typed(result, self.maker.dtype(branches[0].get(name))))
        if isinstance(self.writer, TokenWriter):
            self.writer.visits = branches[0].visits  # type: ignore[attr-defined]
        return None

    def _still_here(self, flag: ir.Value) -> ir.Value:
        return flag if self.here is None else self.op("And", flag, self.here)

    def _count(self, value: ir.Value) -> ir.Value:
        return self.op("Cast", value, to=_INT32)


def _above(writer: Any, op: ops.Op, threshold: float, is_read: bool = False) -> ir.Value:
    if not is_read:
        writer.read([op], None)
    score = writer.maker.scope.op("Reshape", writer.get(names.SCORES), _SCALAR)
    return writer.maker.scope.op("Greater", score, np.float32(threshold))
