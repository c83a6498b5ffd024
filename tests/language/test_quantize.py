import copy

import torch

from depthc.backends.onnx.decoder.blockwise import GROUP, packed_weight
from depthc.backends.onnx.decoder.importance import channel_importance
from depthc.passes.pipeline import finish
from depthc.sources import SourceModel
from tests import decoders


def rounded(weight, importance):
    codes, scales = packed_weight(weight, importance, bits=4)
    signed = torch.stack([codes & 15, codes >> 4], -1).flatten(-2) - 8.0
    return (signed * scales[..., None]).flatten(1).T


def test_rounding_spares_the_channels_that_matter():
    weight = torch.randn(2 * GROUP, 50, generator=torch.Generator().manual_seed(0))
    importance = torch.ones(2 * GROUP)
    plain = rounded(weight, importance) - weight
    assert plain.norm() < 0.1 * weight.norm()
    importance[7] = 1000
    assert (rounded(weight, importance) - weight)[7].norm() < 0.5 * plain[7].norm()


def test_random_tokens_find_a_large_channel():
    model = copy.deepcopy(decoders.model("llama"))
    with torch.no_grad():
        model.model.layers[2].post_attention_layernorm.weight[5] = 30
    found = channel_importance(finish(SourceModel(model).capture(None, None)))
    (gate,) = (v for name, v in found.items() if name.endswith("layers.2.mlp.gate_proj.weight"))
    assert gate[5] > 10 * gate.median() and len(found) == 4 * 7 + 1
