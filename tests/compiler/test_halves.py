import pytest
import torch
from torch import nn

import depthc
from depthc import ConstantGate, Skip
from depthc.errors import PolicyError
from depthc.passes.split_block import SplitBlock
from tests import models


@pytest.mark.parametrize("name", models.ARCHITECTURES)
@torch.no_grad()
def test_the_halves_make_the_block(name):
    program, inputs = models.program(name), models.inputs(name, (9, 3, 5))
    split = SplitBlock(1)(program)
    assert [op.part for op in split.body] == [None, "attention", "feed_forward", None, None]
    torch.testing.assert_close(split(inputs).answers, program(inputs).answers, rtol=0, atol=0)


class Passes(nn.Module):
    def forward(self, hidden, *args, **kwargs):
        return hidden, None


def test_skipping_attention_leaves_the_feed_forward_layer_and_its_norm():
    inputs, expected = models.inputs("bert"), models.build("bert")
    expected.bert.encoder.layer[1].attention = Passes()
    policy = Skip(1, ConstantGate(-1), "attention")
    fast = depthc.compile(models.model("bert"), policy, target="torch")
    torch.testing.assert_close(fast(**inputs).logits, expected(**inputs).logits)
    assert "block 1 feed_forward" in str(fast.program)


def test_a_block_is_on_the_path_once_if_either_half_ran():
    policy = [
        Skip(1, models.LongerThan(3), "attention"),
        Skip(1, models.LongerThan(6), "feed_forward"),
        Skip(2, models.LongerThan(6), "attention"),
    ]
    fast = depthc.compile(models.model("bert"), policy, target="torch")
    trace = fast.trace(**models.inputs("bert", (2, 5, 9)))
    assert trace.paths == [[0, 2, 3], [0, 1, 2, 3], [0, 1, 2, 3]]
    assert trace.flops[0] < trace.flops[1] < trace.flops[2]


def test_a_block_without_halves_is_refused():
    model, example = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), {"input": torch.ones(2, 3, 4)}
    with pytest.raises(PolicyError, match="Block 0 has no halves"):
        depthc.compile(model, Skip(0, ConstantGate(1), "attention"), example_inputs=example)
    with pytest.raises(PolicyError, match="of one block; found 'attention' of 0-1"):
        Skip("0-1", ConstantGate(1), "attention")
