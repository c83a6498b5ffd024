"""Puts a span of blocks behind a gate: to be skipped, looped, or run a chosen number of times."""

from __future__ import annotations

from dataclasses import dataclass

from depthc.compiler import ops
from depthc.compiler.modules import stream_reader
from depthc.compiler.program import Program
from depthc.passes.placing import wrap_span
from depthc.policies import rules


@dataclass(frozen=True)
class GateSpan:
    rule: rules.Skip | rules.Loop | rules.Route

    def __call__(self, program: Program) -> Program:
        rule = self.rule
        if isinstance(rule, rules.Route):
            router = stream_reader(program, rule.router)
            return wrap_span(program, rule.blocks, lambda span: ops.Route(span, router))
        gate = stream_reader(program, rule.gate, scores=True)
        if isinstance(rule, rules.Loop):
            return wrap_span(program, rule.blocks, lambda span: ops.Loop(span, gate, rule.cap))
        return wrap_span(program, rule.blocks, lambda span: ops.Skip(span, gate), rule.part)
