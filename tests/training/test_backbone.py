import pytest
import torch

from depthc import Policy
from depthc.passes.pipeline import apply_policy
from depthc.sources import SourceModel
from depthc.training.backbone import make_backbone
from tests import models


@pytest.mark.parametrize(
    ("name", "kind"), [("bert", "lora"), ("albert", "lora"), ("albert", "full")]
)
@torch.no_grad()
def test_the_learned_weights_give_the_trained_programs_answers(name, kind):
    captured, inputs = models.program(name), models.inputs(name)
    original = captured(inputs).answers[0]
    backbone = make_backbone(kind, SourceModel(models.model(name)), captured)
    for weight in backbone.program.parameters():
        if weight.requires_grad:
            weight += 0.05 * torch.randn_like(weight)
    expected = backbone.program(inputs).answers[0]
    shipped = apply_policy(captured, Policy(*backbone.learned(backbone.program)))
    torch.testing.assert_close(shipped(inputs).answers[0], expected, rtol=1e-3, atol=1e-4)
    assert (expected - original).abs().max() > 0.01
    assert torch.equal(captured(inputs).answers[0], original)
