"""Lets rows leave early, with a head's answer."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from depthc.compiler import ops
from depthc.compiler.modules import answer_reader, stream_reader
from depthc.compiler.program import Program
from depthc.errors import PolicyError
from depthc.passes.placing import check_has_tokens, check_in_range
from depthc.policies import rules
from depthc.runtime.plan import ATTENTION


@dataclass(frozen=True)
class InsertExits:
    """An exit follows every visit to its block, or to a gated span that ends in it.

    All go in at once, because one with a history is not valid until those before it are in.
    """

    exits: Sequence[rules.Exit]

    def __call__(self, program: Program) -> Program:
        following: dict[int, list[ops.Op]] = {}
        for rule in self.exits:
            check_in_range(program, [rule.after])
            following.setdefault(rule.after, []).append(_exit_op(program, rule))
        body = list(following.get(rules.EMBEDDING, []))
        for op in program.body:
            ends_block = op.blocks and op.part != ATTENTION
            body += [op, *(following.get(op.blocks[-1], []) if ends_block else [])]
        for block, (first, *_) in following.items():
            if first not in body:
                raise PolicyError(
                    f"No exit can follow block {block}: it is not in the chain, or is in the "
                    f"middle of a gated span. So far:\n{program}"
                )
        return program.with_body(body)


def _exit_op(program: Program, rule: rules.Exit) -> ops.Op:
    if rule.head is not None and program.origin.generates:
        raise PolicyError(
            "A language model's own head answers at its exits, so give them head=None and a gate "
            "that reads the stream."
        )
    if rule.per_token:
        check_has_tokens(program, rule.after)
    read = functools.partial(stream_reader, program, rule.after, per_token=rule.per_token)
    if rule.head is None:
        return ops.Leave(read(rule.gate, scores=True), rule.threshold)
    head = read(rule.head)
    gate = answer_reader(head, rule.gate, rule.history)
    return ops.Exit(head, gate, rule.threshold, rule.history, rule.per_token)
