"""Models with several stacks."""

import functools

import numpy as np
import pytest
import torch

import depthc
from depthc import Chain, Exit, Policy
from depthc.errors import PolicyError
from depthc.passes.pipeline import apply_policy
from depthc.sources import SourceModel
from tests import architectures
from tests.models import Hash


@functools.cache
def bart():
    return SourceModel(architectures.model("bart")).capture(None, None)


def test_blocks_are_numbered_through_the_encoder_and_the_decoder():
    assert str(apply_policy(bart(), Policy(Chain("0,0,3")))).splitlines()[1:] == [
        "  embed",
        "  blocks 0,0",
        "  bridge to model.decoder.layers",
        "  block 3",
        "  head",
    ]


def test_rows_with_different_numbers_of_end_tokens_do_not_mix():
    """The model itself refuses such a batch."""
    rows = [[0, 7, 2, 2, 9, 2], [0, 5, 8, 2, 1, 1]]
    ids = torch.tensor(rows)
    (found,) = bart()({"input_ids": ids, "attention_mask": (ids != 1).long()}).answers
    for row, logits in zip(ids, found, strict=True):
        expected = architectures.model("bart")(row[row != 1][None]).logits[0]
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


def test_a_chain_in_a_resnet_drops_the_same_blocks_as_deleting_them_does():
    model, pixels = architectures.model.__wrapped__("resnet"), torch.randn(3, 3, 32, 32)
    fast = depthc.compile(model, Chain([1, 2]))
    first, second = (stage.layers for stage in model.resnet.encoder.stages)
    counts = len(first), len(second)
    assert fast.manifest.source.block_count == sum(counts) - 2
    first[1], second[2] = torch.nn.Identity(), torch.nn.Identity()
    np.testing.assert_allclose(fast(pixels).logits, model(pixels).logits.detach(), atol=1e-3)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (Chain("0-3,1"), "takes the stacks in their order"),
        (Exit(0, Hash(3), 1), "only exit in the last stack"),
    ],
)
def test_refusals(rule, message):
    with pytest.raises(PolicyError, match=message):
        apply_policy(bart(), Policy(rule))
