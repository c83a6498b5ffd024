"""ONNX Runtime against the interpreter, on routes and shapes that capture never saw."""

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import depthc
from depthc import Chain, Exit, Loop, Parallel, Patience, Policy, Route, Skip
from depthc.backends.target import Target
from depthc.backends.torch import TorchEngine
from depthc.errors import BackendError
from depthc.passes.pipeline import apply_policy
from tests import models
from tests.models import CLASSES, DEPTH, Hash

EVERY_OP = Policy(
    Skip(0, Hash(seed=1)),
    Exit(0, Hash(CLASSES, seed=2), 1.0),
    Loop(1, Hash(seed=3), cap=3),
    Route(2, Hash(3, seed=4)),
    Exit(2, Hash(CLASSES, seed=5), 0.7),
    Skip(3, Hash(seed=6)),
)


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], rtol=2e-3, atol=2e-3, err_msg=name)


@pytest.mark.parametrize("name", models.ARCHITECTURES)
def test_every_op_on_every_architecture(name):
    program = apply_policy(models.program(name), EVERY_OP)
    engine = Target(threads=1).build(program).engine
    batches = [[1 + index % 13 for index in range(40)], *([length] for length in range(1, 12))]
    for seed, lengths in enumerate(batches):
        feed = models.feed(name, lengths, seed)
        found = engine.run(feed)
        assert_same(found, TorchEngine(program).run(feed))
        if len(lengths) > 1:
            assert all(len(set(column)) > 1 for column in found["depthc_route"].T)


HALVES_AND_HISTORY = Policy(
    Exit(-1, Hash(CLASSES, seed=1), 1.0),
    Skip(0, Hash(seed=2), "attention"),
    Skip(0, Hash(seed=3), "feed_forward"),
    Exit(0, Hash(CLASSES, seed=4), 0.5, Patience(), history=1),
    Parallel("1-2"),
    Exit(2, Hash(CLASSES, seed=5), 0.5, Patience(), history=2),
    Skip(3, Hash(seed=6), "feed_forward"),
)


@pytest.mark.parametrize("name", models.ARCHITECTURES)
def test_half_blocks_parallel_spans_and_exits_with_a_history(name):
    program = apply_policy(models.program(name), HALVES_AND_HISTORY)
    engine = Target(threads=1).build(program).engine
    for seed, lengths in enumerate([[1 + index % 13 for index in range(60)], [5], [9], [2]]):
        feed = models.feed(name, lengths, seed)
        found = engine.run(feed)
        assert_same(found, TorchEngine(program).run(feed))
        if len(lengths) > 1:
            assert all(len(set(column)) > 1 for column in found["depthc_route"].T)


def test_a_matching_head_at_the_embedding():
    torch.manual_seed(0)
    head = depthc.TokenHead(models.model("bert").config.hidden_size, CLASSES, 8, matching=True)
    program = apply_policy(models.program("bert"), Policy(Exit(-1, head, -np.inf)))
    engine = Target(threads=1).build(program).engine
    for seed, lengths in enumerate([[1, 13, 2, 7], [9], [1]]):
        feed = models.feed("bert", lengths, seed)
        assert_same(engine.run(feed), TorchEngine(program).run(feed))


@st.composite
def policies(draw):
    chain = draw(st.lists(st.integers(0, DEPTH - 1), min_size=1, max_size=6))
    rules = [Chain(chain)]
    for block in sorted(set(chain)):
        seed = draw(st.integers(0, 99))
        gated = [
            Skip(block, Hash(seed=seed)),
            Loop(block, Hash(seed=seed), cap=1 + seed % 3),
            Route(block, Hash(3, seed)),
        ]
        rules += draw(st.lists(st.sampled_from(gated), max_size=1))
        if draw(st.booleans()):
            rules.append(Exit(block, Hash(CLASSES, seed), draw(st.sampled_from([-1, 0.5, 3]))))
    return Policy(*rules)


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(
    name=st.sampled_from(["bert", "own"]),
    policy=policies(),
    lengths=st.lists(st.integers(1, 30), min_size=1, max_size=9),
    pad_left=st.booleans(),
)
def test_drawn_programs_shapes_and_padding(name, policy, lengths, pad_left):
    program = apply_policy(models.program(name), policy)
    feed = models.feed(name, lengths)
    if pad_left:
        feed = {key: array[:, ::-1].copy() for key, array in feed.items()}
    assert_same(Target(threads=1).build(program).engine.run(feed), TorchEngine(program).run(feed))


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_row_does_not_depend_on_its_batch_or_its_padding(precision):
    engine = (
        Target(precision=precision).build(apply_policy(models.program("bert"), EVERY_OP)).engine
    )
    lengths = [2 + index % 17 for index in range(32)]
    feed = models.feed("bert", lengths)
    together = engine.run(feed)
    for row, length in enumerate(lengths):
        alone = engine.run({key: array[row : row + 1, :length] for key, array in feed.items()})
        for name, array in alone.items():
            np.testing.assert_allclose(array[0], together[name][row], atol=1e-4)


@pytest.mark.parametrize("name", ["bert", "modernbert", "vit"])
def test_int8_stays_close_to_the_interpreter(name):
    program = apply_policy(models.program(name), Policy())
    feed = models.feed(name, range(3, 35))
    found = Target(precision="int8").build(program).engine.run(feed)["logits"]
    expected = TorchEngine(program).run(feed)["logits"]
    assert 0 < np.abs(found - expected).mean() < 0.1 * expected.std()


def test_outputs_with_an_entry_for_each_token_and_several_outputs():
    model = hf.AutoModel.from_config(models.CONFIGS["bert"]()).eval()
    inputs = models.inputs("bert", (9, 2, 5))
    found, expected = depthc.compile(model, None)(**inputs), model(**inputs)
    real = inputs["attention_mask"].bool()
    close = {"rtol": 1e-4, "atol": 1e-4}
    torch.testing.assert_close(found.pooler_output, expected.pooler_output, **close)
    torch.testing.assert_close(found[0][real], expected.last_hidden_state[real], **close)


class ReadsPadding(models.OwnModel):
    def forward(self, tokens, attention_mask):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, attention_mask == 0)
        return self.out(x.mean(1))


class TorchLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(models.VOCABULARY, models.WIDTH)
        layer = nn.TransformerEncoderLayer(models.WIDTH, 4, 48, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)

    def forward(self, tokens, attention_mask):
        return self.encoder(self.embed(tokens), src_key_padding_mask=attention_mask == 0)[:, 0]


@pytest.mark.parametrize(("kind", "packed"), [(ReadsPadding, False), (TorchLayers, True)])
def test_padding_is_dropped_only_where_the_model_ignores_it(kind, packed):
    def inputs(lengths):
        return dict(
            zip(["tokens", "attention_mask"], models.inputs("bert", lengths).values(), strict=True)
        )

    model = kind().eval()
    fast = depthc.compile(model, Skip(1, models.LongerThan(0)), example_inputs=inputs((6,)))
    assert fast.manifest.signature.padding.ignored == packed
    other = inputs((2, 11, 5))
    torch.testing.assert_close(fast(*other.values()), model(**other), rtol=1e-4, atol=1e-4)


def test_int8_is_refused_where_it_would_change_nothing():
    model = nn.Sequential(nn.Conv1d(4, 4, 1), nn.Conv1d(4, 4, 1))
    with pytest.raises(BackendError, match="Only linear layers are quantized"):
        depthc.compile(model, None, example_inputs={"input": torch.ones(2, 4, 5)}, precision="int8")


def test_int8_reaches_products_written_as_addmm():
    config = hf.GPT2Config(n_embd=32, n_layer=2, n_head=4, vocab_size=60, initializer_range=0.1)
    model, ids = hf.GPT2LMHeadModel(config).eval(), models.inputs("bert", (9, 9))["input_ids"]
    found, expected = depthc.compile(model, None, precision="int8")(ids).logits, model(ids).logits
    assert 1e-4 < (found - expected).abs().mean() < 0.1 * expected.std()


class Exotic(nn.Linear):
    def forward(self, x):
        return torch.special.bessel_j0(super().forward(x))


def test_an_op_with_no_onnx_form_is_named_with_its_block():
    model, example = nn.Sequential(Exotic(4, 4), Exotic(4, 4)), {"input": torch.ones(2, 4)}
    with pytest.raises(BackendError, match=r"block0.*bessel_j0.*target='torch'"):
        depthc.compile(model, None, example_inputs=example)
    fast = depthc.compile(model, None, example_inputs=example, target="torch")
    torch.testing.assert_close(fast(**example), model(**example))
