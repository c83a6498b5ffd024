import pytest
import torch

from depthc import Certainty, Patience, PooledLinear, SemanticGate, TokenHead


def started(gate):
    torch.nn.init.normal_(gate.project.weight)
    return gate


MODULES = {
    "pooled": PooledLinear(8, 3),
    "token": TokenHead(8, 3),
    "matching": TokenHead(8, 3, matching=True),
    **{name: started(SemanticGate(8, pooling=name)) for name in ("mean", "cls", "random")},
}


@pytest.mark.parametrize("module", MODULES.values(), ids=MODULES)
@pytest.mark.parametrize("start", [0, 2, 4], ids=["right", "both", "left"])
def test_built_in_modules_ignore_padding_on_either_side(module, start):
    hidden = torch.randn(1, 9, 8, generator=torch.Generator().manual_seed(0))
    mask = torch.zeros(1, 9, dtype=torch.bool)
    mask[:, start : start + 5] = True
    alone = module(hidden[mask][None], mask[mask][None])
    torch.testing.assert_close(module(hidden, mask), alone)


def test_a_new_semantic_gate_gives_every_row_nine_tenths():
    scores = SemanticGate(8)(torch.randn(3, 4, 8), torch.ones(3, 4, dtype=torch.bool))
    torch.testing.assert_close(scores.sigmoid(), torch.full((3, 1), 0.9))


def test_certainty_is_minus_the_entropy():
    logits = torch.tensor([[0.0, 0.0], [200.0, 0.0], [1.0, -1.0]])
    entropy = torch.distributions.Categorical(logits=logits).entropy()
    torch.testing.assert_close(Certainty()(logits), -entropy)


def test_patience_counts_only_an_unbroken_run():
    latest_first = torch.eye(2)[torch.tensor([[1, 1, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]])]
    assert Patience()(*latest_first).tolist() == [2, 0, 3]
