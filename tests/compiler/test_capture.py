import copy

import pytest
import torch
import transformers as hf
from torch import nn

import depthc
from depthc import Chain, Policy
from depthc.compiler.capture import capture
from depthc.errors import CaptureError
from depthc.passes.pipeline import apply_policy
from depthc.runtime.signature import Padding
from tests import models

STACKS = {
    "bert": "bert.encoder.layer",
    "roberta": "roberta.encoder.layer",
    "distilbert": "distilbert.transformer.layer",
    "albert": "albert.encoder.albert_layer_groups",
    "deberta": "deberta.encoder.layer",
    "modernbert": "model.layers",
    "vit": "vit.layers",
    "own": "blocks",
}


def rearranged(name, order):
    """The original model, with its own list of layers put in that order."""
    model = copy.deepcopy(models.model(name))
    layers = model.get_submodule(STACKS[name])
    if name == "albert":  # Its four blocks are two calls to each of two groups.
        order = [index // 2 for index in order]
        model.config.num_hidden_groups = len(order)
    if name != "own":
        model.config.__dict__["num_hidden_layers"] = len(order)
    model.set_submodule(STACKS[name], nn.ModuleList(layers[index] for index in order))
    return model


@pytest.mark.parametrize("name", models.ARCHITECTURES)
@pytest.mark.parametrize("order", [[0, 1, 2, 3], [3, 0, 0, 2, 1, 2], [1]])
@torch.no_grad()
def test_a_chain_equals_the_model_with_its_layers_rearranged(name, order):
    program = apply_policy(models.program(name), Policy(Chain(order)))
    model = rearranged(name, order)
    for lengths in [(1,), (13, 2, 9)]:
        inputs = models.inputs(name, lengths, seed=5)
        expected = models.logits_of(model(**inputs))
        torch.testing.assert_close(program(inputs).answers[0], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", models.ARCHITECTURES)
def test_finds_the_stack_and_the_padding(name):
    program = models.program(name)
    assert (program.origin.stack, program.origin.block_count) == (STACKS[name], models.DEPTH)
    padding = {"vit": None, "own": Padding("pad_mask", 1, ignored=True)}
    assert program.signature.padding == padding.get(name, Padding("attention_mask", 0, True))


def test_robertas_limit_allows_for_its_position_offset():
    assert models.program("roberta").signature.max_length == models.MAX_LENGTH - 2


def test_the_model_is_left_as_it_was():
    model = models.build("own").to(torch.bfloat16).train()
    model.blocks[1].eval()
    before = copy.deepcopy(model.state_dict())
    capture(model, models.inputs("own"))
    assert [block.training for block in model.blocks] == [True, False, True, True]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_program_moves_to_another_device_without_the_model():
    model = models.build("bert")
    program = capture(model, models.inputs("bert")).to("meta")
    inputs = {name: tensor.to("meta") for name, tensor in models.inputs("bert").items()}
    assert program(inputs).answers[0].is_meta
    assert all(parameter.is_cpu for parameter in model.parameters())


def test_an_example_of_one_row_and_one_token_fixes_neither():
    program = capture(models.model("bert"), models.inputs("bert", (1,)))
    inputs = models.inputs("bert", (5, 3, 6))
    torch.testing.assert_close(program(inputs).answers[0], models.model("bert")(**inputs).logits)


def test_sizes_that_come_from_tensor_values_as_in_the_first_deberta():
    sizes = {"hidden_size": 16, "pooler_hidden_size": 16, "intermediate_size": 16, "vocab_size": 60}
    config = hf.DebertaConfig(
        **sizes,
        num_hidden_layers=2,
        num_attention_heads=2,
        relative_attention=True,
        pos_att_type="c2p",
    )
    model, inputs = (
        hf.DebertaForSequenceClassification(config).eval(),
        models.inputs("bert", (3, 11)),
    )
    torch.testing.assert_close(depthc.compile(model, None)(**inputs).logits, model(**inputs).logits)


def test_a_value_that_block_0_makes_for_the_others_is_hoisted():
    config = hf.T5Config(d_model=16, d_kv=4, d_ff=16, num_layers=3, num_heads=2, vocab_size=60)
    model, inputs = hf.T5EncoderModel(config).eval(), models.inputs("bert")
    program = apply_policy(capture(model, inputs), Policy(Chain("1-2")))
    bias = model.encoder.block[0].layer[0].SelfAttention.relative_attention_bias
    del model.encoder.block[0]
    attention = model.encoder.block[0].layer[0].SelfAttention
    attention.relative_attention_bias, attention.has_relative_attention_bias = bias, True
    torch.testing.assert_close(program(inputs).answers[0], model(**inputs).last_hidden_state)


class Net(nn.Module):
    """Three layers and norms, wired by the function given."""

    def __init__(self, wiring):
        super().__init__()
        self.first, self.last = nn.Linear(4, 8), nn.Linear(8, 2)
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
        self.norms = nn.ModuleList(nn.LayerNorm(8) for _ in range(3))
        self.wiring = wiring
        self.order = [0, 1, 2]

    def forward(self, x):
        x = self.first(x)
        for index in self.order:
            x = self.wiring(x, self.layers[index], self.norms[index])
        return self.last(x)


EXAMPLE = {"x": torch.linspace(-1, 1, 24).reshape(2, 3, 4)}


@pytest.mark.parametrize(
    "wiring",
    [
        lambda x, layer, norm: layer(x).relu(),
        lambda x, layer, norm: x + layer(norm(x)),
        lambda x, layer, norm: norm(x + layer(x)),
        lambda x, layer, norm: layer(x).add_(x).tanh_(),
    ],
)
def test_work_between_the_calls_belongs_to_its_block(wiring):
    model = Net(wiring)
    program = apply_policy(capture(model, EXAMPLE), Policy(Chain([2, 0, 2, 1])))
    model.order = [2, 0, 2, 1]
    torch.testing.assert_close(program(EXAMPLE).answers[0], model(**EXAMPLE))


class TwoStacks(nn.Module):
    def __init__(self):
        super().__init__()
        self.lower = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        self.upper = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))

    def forward(self, x):
        return self.upper(self.lower(x))


def test_every_stack_is_captured_unless_the_user_names_one():
    assert capture(TwoStacks(), EXAMPLE).origin.stack == "lower,upper"
    with pytest.raises(CaptureError, match="'middle' is not a block stack: found 'lower'"):
        capture(TwoStacks(), EXAMPLE, stack="middle")
    assert capture(TwoStacks(), EXAMPLE, stack="lower").origin.block_count == 2
    assert capture(TwoStacks(), EXAMPLE, stack="upper").origin.block_count == 3


class SumsAllLayers(Net):
    def forward(self, x):
        states = [self.first(x)]
        for layer in self.layers:
            states.append(layer(states[-1]))
        return self.last(sum(states[1:]))


@pytest.mark.parametrize(
    ("model", "example", "message"),
    [
        (
            nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2)),
            {"input": EXAMPLE["x"]},
            "no block stack",
        ),
        (SumsAllLayers(None), EXAMPLE, "no block stack.*exactly one value"),
        (Net(lambda x, f, _: f(x) if x.sum() > 0 else x), EXAMPLE, "does not export"),
        (Net(lambda x, f, _: f(x) + torch.rand_like(x)), EXAMPLE, "disagree"),
        (Net(lambda x, f, _: f(x) * (2 if x.shape[0] == 1 else 1)), EXAMPLE, "disagree"),
        (Net(None), {"y": EXAMPLE["x"]}, "fails on inputs.*'y'"),
        (Net(None), {"x": "text"}, "not a tensor"),
        (Net(None), {}, "must be a dict"),
    ],
)
def test_refusals_name_the_cause(model, example, message):
    with pytest.raises(CaptureError, match=message):
        capture(model, example)
