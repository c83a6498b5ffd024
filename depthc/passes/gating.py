"""Puts a span of blocks behind a gate: to be skipped, looped, or run a chosen number of times."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from depthc.compiler import ops
from depthc.compiler.fixed import WHOLE, TopTokens
from depthc.compiler.graphs import dims, results
from depthc.compiler.modules import stream_reader
from depthc.compiler.program import Program
from depthc.passes.placing import check_has_tokens, check_in_range, fixed_inputs, wrap_span
from depthc.policies import rules
from depthc.spans import check_length


@dataclass(frozen=True)
class GateSpan:
    rule: rules.Skip | rules.Loop | rules.Route

    def __call__(self, program: Program) -> Program:
        rule, part = self.rule, None
        check_in_range(program, rule.blocks)
        if rule.per_token:
            check_has_tokens(program, rule.blocks[0])
        read = functools.partial(stream_reader, program, rule.blocks[0], per_token=rule.per_token)
        kind: type[ops.SpanControl]
        if isinstance(rule, rules.Route):
            kind, gate = ops.Route, read(rule.router)
            choices = dims(results(gate.graph)[0])[-1:]
            cap = choices[0] - 1 if choices and isinstance(choices[0], int) else 1
        elif isinstance(rule, rules.Loop):
            kind, gate, cap = ops.Loop, read(rule.gate, scores=True), rule.cap
        else:
            kind, gate, cap, part = ops.Skip, read(rule.gate, scores=True), 1, rule.part

        def wrap(span: list[ops.Block]) -> ops.Op:
            if isinstance(rule, rules.Route) or rule.keep is None:
                return kind(span, gate, cap, rule.per_token)
            powers = range(cap) if kind is ops.Loop else [1]
            shares = [round(WHOLE * max(rule.keep**n, rules.LEAST_KEPT)) for n in powers]
            return TopTokens(span, fixed_inputs(program, span), gate, shares)

        if kind is ops.Loop and rule.per_token:
            check_length(cap * len(rule.blocks))  # Its turns are written out.
        return wrap_span(program, rule.blocks, wrap, part)
