import math

import pytest
import torch
from torch import nn

from depthc import Chain, ConstantGate, Exit, Loop, Policy, Route, Skip
from depthc.errors import PolicyError
from depthc.passes.pipeline import apply_policy
from tests import models
from tests.models import CLASSES, gate


def body_text(*rules, name="own"):
    lines = str(apply_policy(models.program(name), Policy(*rules))).splitlines()
    return [line.strip() for line in lines[2:-1]]


def test_the_printed_program():
    captured = models.program("bert")
    policy = Policy(
        Chain("0,(1-2)x2,0,3"),
        Loop("1-2", gate(), cap=3),
        Route(0, gate(3)),
        Exit(2, gate(CLASSES), 1.5),
        Skip(3, gate()),
    )
    assert str(apply_policy(captured, policy)) == (
        "program(input_ids, attention_mask) -> logits\n"
        "  embed\n"
        "  route block 0 for argmax PooledLinear turns\n"
        "  loop blocks 1-2 while PooledLinear > 0, at most 3 turns\n"
        "  exit with PooledLinear if Margin > 1.5\n"
        "  loop blocks 1-2 while PooledLinear > 0, at most 3 turns\n"
        "  exit with PooledLinear if Margin > 1.5\n"
        "  route block 0 for argmax PooledLinear turns\n"
        "  skip block 3 (ending on position 0 only) unless PooledLinear > 0\n"
        "  head"
    )
    assert str(captured).splitlines()[2] == "  blocks 0-3"


class AlwaysTwice(nn.Module):
    def __init__(self):
        super().__init__()
        self.scores = nn.Parameter(torch.tensor([0.0, 0.0, 1.0]))

    def forward(self, hidden):
        return self.scores.expand(hidden.shape[0], -1)


class AlwaysFalse(nn.Module):
    def forward(self, hidden, mask):
        return torch.zeros_like(mask[:, 0])


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (Skip("1-2", ConstantGate(1)), "blocks 0-3"),
        (Skip("1-2", ConstantGate(-1)), "blocks 0,3"),
        (Skip(0, AlwaysFalse()), "blocks 1-3"),
        (Loop(1, ConstantGate(1), cap=3), "blocks 0-1,1,1-3"),
        (Loop(1, ConstantGate(-1), cap=3), "blocks 0-3"),
        (Route(3, AlwaysTwice()), "blocks 0-3,3"),
        (Exit(1, gate(CLASSES), math.inf), "blocks 0-3"),
        (Exit(1, gate(CLASSES), -math.inf), "blocks 0-1"),
        (Exit(1, gate(CLASSES), 0, ConstantGate(1)), "blocks 0-1"),
    ],
)
def test_a_constant_gate_folds_away(rule, expected):
    assert body_text(rule) == [expected]


def test_a_gate_that_reads_only_the_mask_is_not_constant():
    assert body_text(Skip(0, models.LongerThan(3)))[0] == "skip block 0 unless LongerThan > 0"


def test_the_last_block_narrows_only_when_the_head_alone_reads_one_position():
    assert body_text(name="vit") == ["blocks 0-3 (ending on position 0 only)"]
    assert body_text(name="own") == ["blocks 0-3"]
    assert "position" not in "".join(body_text(Exit(3, gate(CLASSES), 1), name="bert"))
    assert "position" not in "".join(body_text(Loop(3, gate(), 2), name="bert"))


class PoolsPadding(nn.Module):
    def forward(self, hidden):
        return hidden.mean(dim=(1, 2))


class ReadsNeighbours(nn.Module):
    def forward(self, hidden):
        return hidden[:, 0, 0] - hidden[:, 0, 0].mean()


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ([Chain("0-4")], "Block 4 is out of range: blocks has 4 blocks, numbered 0 to 3"),
        ([Skip(9, gate())], "Block 9 is out of range"),
        ([Chain("0,2"), Skip(1, gate())], "span 1 does not run as plain blocks"),
        ([Skip("0-1", gate()), Loop("1-2", gate(), 2)], "may not overlap"),
        ([Skip("0-1", gate()), Exit(0, gate(CLASSES), 1)], "middle of a gated span"),
        ([Loop(0, gate(), 0)], "cap must be from 1 to 64"),
        ([Skip(0, nn.Linear(7, 1))], "Linear does not export.*width"),
        ([Exit(0, gate(5), 1)], r"head gives \[rows, 5\]; the model gives \[rows, 3\]"),
        ([Skip(0, PoolsPadding())], "PoolsPadding gives a row different results.*masked_mean"),
        ([Skip(0, ReadsNeighbours())], "different results alone"),
    ],
)
def test_a_policy_that_does_not_fit_is_refused(rules, message):
    with pytest.raises(PolicyError, match=message):
        body_text(*rules)


def test_gates_that_share_a_trace_keep_their_own_weights():
    gates = [gate(seed=1), gate(seed=2)]
    program = apply_policy(models.program("own"), Policy(Skip(0, gates[0]), Skip(1, gates[1])))
    hidden, mask = torch.linspace(-1, 1, 192).reshape(2, 3, 32), torch.ones(2, 3, dtype=torch.bool)
    for op, module in zip(program.body, gates, strict=False):
        torch.testing.assert_close(op.gate(hidden, mask)[0], module(hidden, mask)[:, 0])
