"""The order of the passes. The verifier runs after each."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from depthc.compiler.program import Program
from depthc.compiler.verifier import verify
from depthc.errors import PolicyError, ProgramError
from depthc.passes.any_path import FollowGivenPath
from depthc.passes.cache_attention import CacheAttention
from depthc.passes.chain import Rearrange
from depthc.passes.exits import InsertExits
from depthc.passes.fold_gates import FoldConstantGates
from depthc.passes.gating import GateSpan
from depthc.passes.merge_tokens import MergeTokens
from depthc.passes.narrow_last_block import NarrowLastBlock
from depthc.passes.parallel import MakeParallel
from depthc.passes.retry import AddRetry
from depthc.passes.split_block import SplitBlock
from depthc.passes.split_tokens import RouteTokens
from depthc.passes.weights import ReplaceWeights
from depthc.policies.policy import Policy
from depthc.policies.rules import (
    AnyPath,
    Chain,
    Exit,
    Loop,
    Merge,
    Parallel,
    Retry,
    Route,
    Skip,
    Weights,
)

Pass = Callable[[Program], Program]


def apply_policy(program: Program, policy: Policy) -> Program:
    """A captured program with the policy's rules in place, simplified."""
    return finish(run_passes(place_rules(program, policy), [FoldConstantGates()]))


def finish(program: Program) -> Program:
    """The passes that come last, for training as for a backend."""
    return run_passes(program, [NarrowLastBlock(), CacheAttention(), RouteTokens()])


def place_rules(program: Program, policy: Policy) -> Program:
    """Each rule becomes an op, and none is simplified away: the form that training runs."""
    rules = policy.rules
    program = run_passes(
        program, (ReplaceWeights(r.tensors) for r in rules if isinstance(r, Weights))
    )
    placing: list[Pass] = [
        *(Rearrange(rule.blocks) for rule in rules if isinstance(rule, Chain)),
        *(FollowGivenPath(1 + rule.returns) for rule in rules if isinstance(rule, AnyPath)),
        *(MakeParallel(rule.blocks) for rule in rules if isinstance(rule, Parallel)),
        *(SplitBlock(rule.blocks[0]) for rule in rules if isinstance(rule, Skip) and rule.part),
        *(GateSpan(rule) for rule in rules if isinstance(rule, Skip | Loop | Route)),
        *(MergeTokens(rule) for rule in rules if isinstance(rule, Merge)),
        InsertExits([rule for rule in rules if isinstance(rule, Exit)]),
        *(AddRetry(rule, program.plain_blocks) for rule in rules if isinstance(rule, Retry)),
    ]
    try:
        return run_passes(program, placing)
    except ProgramError as error:
        raise PolicyError(f"The policy does not fit this model. In {error}") from error


def run_passes(program: Program, passes: Iterable[Pass]) -> Program:
    for rewrite in passes:
        program = verify(rewrite(program))
    return program
