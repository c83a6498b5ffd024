"""Lets rows leave early, with a head's answer."""

from __future__ import annotations

from dataclasses import dataclass

from depthc.compiler import ops
from depthc.compiler.modules import answer_reader, stream_reader
from depthc.compiler.program import Program
from depthc.errors import PolicyError
from depthc.passes.placing import check_in_range
from depthc.policies import rules


@dataclass(frozen=True)
class InsertExit:
    """The exit follows every visit to its block, or to a gated span that ends in it."""

    rule: rules.Exit

    def __call__(self, program: Program) -> Program:
        rule = self.rule
        check_in_range(program, [rule.after])
        head = stream_reader(program, rule.head)
        exit_op = ops.Exit(head, answer_reader(head, rule.gate), rule.threshold)
        body: list[ops.Op] = []
        for op in program.body:
            body += [op, exit_op] if op.blocks[-1:] == [rule.after] else [op]
        if exit_op not in body:
            raise PolicyError(
                f"No exit can follow block {rule.after}: it is not in the chain, or is in the "
                f"middle of a gated span. So far:\n{program}"
            )
        return program.with_body(body)
