"""The order of the passes. The verifier runs after each."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from depthc.compiler.program import Program
from depthc.compiler.verifier import verify
from depthc.errors import PolicyError, ProgramError
from depthc.passes.chain import Rearrange
from depthc.passes.exits import InsertExit
from depthc.passes.fold_gates import FoldConstantGates
from depthc.passes.gating import GateSpan
from depthc.passes.narrow_last_block import NarrowLastBlock
from depthc.policies.policy import Policy
from depthc.policies.rules import Chain, Exit, Loop, Route, Skip

Pass = Callable[[Program], Program]


def apply_policy(program: Program, policy: Policy) -> Program:
    """A captured program with the policy's rules in place, simplified."""
    rules = policy.rules
    placing: list[Pass] = [
        *(Rearrange(rule.blocks) for rule in rules if isinstance(rule, Chain)),
        *(GateSpan(rule) for rule in rules if isinstance(rule, Skip | Loop | Route)),
        # Each exit goes straight after its block, so this keeps exits of one block in order.
        *(InsertExit(rule) for rule in reversed(rules) if isinstance(rule, Exit)),
    ]
    try:
        program = run_passes(program, placing)
    except ProgramError as error:
        raise PolicyError(f"The policy does not fit this model. In {error}") from error
    return run_passes(program, [FoldConstantGates(), NarrowLastBlock()])


def run_passes(program: Program, passes: Iterable[Pass]) -> Program:
    for rewrite in passes:
        program = verify(rewrite(program))
    return program
