"""Puts a span of blocks behind a gate: to be skipped, looped, or run a chosen number of times."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from depthc.compiler import ops
from depthc.compiler.graphs import dims, results
from depthc.compiler.modules import stream_reader
from depthc.compiler.program import Program
from depthc.passes.placing import wrap_span
from depthc.policies import rules


@dataclass(frozen=True)
class GateSpan:
    rule: rules.Skip | rules.Loop | rules.Route

    def __call__(self, program: Program) -> Program:
        rule, part = self.rule, None
        read = functools.partial(stream_reader, program, per_token=rule.per_token)
        kind: type[ops.SpanControl]
        if isinstance(rule, rules.Route):
            kind, gate = ops.Route, read(rule.router)
            choices = dims(results(gate.graph)[0])[-1:]
            cap = choices[0] - 1 if choices and isinstance(choices[0], int) else 1
        elif isinstance(rule, rules.Loop):
            kind, gate, cap = ops.Loop, read(rule.gate, scores=True), rule.cap
        else:
            kind, gate, cap, part = ops.Skip, read(rule.gate, scores=True), 1, rule.part
        wrap = functools.partial(kind, gate=gate, cap=cap, per_token=rule.per_token)
        return wrap_span(program, rule.blocks, wrap, part)
