"""Turns a program with exits into one that shows what each exit would have answered."""

from __future__ import annotations

from dataclasses import dataclass

from depthc.compiler import ops
from depthc.compiler.program import Program


@dataclass(frozen=True)
class WatchExits:
    """No row leaves. As rows are independent, one run then settles the result of any thresholds."""

    def __call__(self, program: Program) -> Program:
        if program.routes_tokens:
            return program
        body = [ops.Watch(op.head) if isinstance(op, ops.Exit) else op for op in program.body]
        return program.with_body(body)
