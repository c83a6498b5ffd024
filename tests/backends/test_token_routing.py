"""Token routing without a cache: what it means, and every backend against the interpreter."""

import functools

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import depthc
from depthc import Chain, Exit, Loop, Merge, Policy, Retry, Route, Shapes, Skip
from depthc.backends.staged.torch import staged_on_torch
from depthc.backends.target import Target
from depthc.backends.torch import TorchEngine
from depthc.errors import PolicyError
from depthc.passes.pipeline import apply_policy
from tests import models
from tests.models import CLASSES, WIDTH, Hash

POLICIES = {
    "thresholds": Policy(
        Skip(0, Hash(seed=1), per_token=True),
        Loop(1, Hash(seed=2), 3, per_token=True),
        Exit(1, None, 0.3, Hash(seed=3)),
        Route("2-3", Hash(3, seed=4), per_token=True),
    ),
    "fixed": Policy(
        Skip(0, Hash(seed=1), keep=0.5),
        Loop(1, Hash(seed=2), 2, keep=0.6),
        Merge("2-3", 0.3, focus=[0.3, 1]),
        Retry(0.8),
    ),
    "top": Policy(Exit(-1, Hash(CLASSES), 1.0), Skip("1-2", Hash(seed=1), keep=0.3)),
}
LENGTHS = [[1 + index % 13 for index in range(20)], [1], [2], [9]]


def linear(seed, outputs=CLASSES):
    torch.manual_seed(seed)
    return nn.Linear(WIDTH, outputs)


SETTLING = Policy(*(Exit(block, linear(block + 1), 0.4, per_token=True) for block in (-1, 0, 2)))


def engine_of(program, target):
    if target == "cuda graphs":
        return staged_on_torch(program, "fp32", Shapes(max_batch=16), "cpu")
    return Target(target, threads=1, engine="onnxruntime").build(program).engine


def assert_agrees(program, target, name):
    engine = engine_of(program, target)
    for seed, lengths in enumerate(LENGTHS):
        feed = models.feed(name, lengths, seed)
        found, expected = engine.run(feed), TorchEngine(program).run(feed)
        assert found.keys() == expected.keys()
        for key in expected:
            real = (
                program.signature.real(feed) if key in program.signature.per_token_outputs else ...
            )
            np.testing.assert_allclose(
                found[key][real], expected[key][real], atol=2e-3, err_msg=key
            )
        if seed == 0:
            route = expected["depthc_route"]
            assert all(len(set(column)) > 1 for column in route.reshape(-1, route.shape[-1]).T)


@pytest.mark.parametrize(
    ("name", "policy", "target"),
    [
        *((name, "thresholds", "onnxruntime") for name in ("bert", "vit", "deberta", "own")),
        *((name, "fixed", "onnxruntime") for name in ("bert", "vit")),
        ("modernbert", "top", "onnxruntime"),
        ("bert", "thresholds", "cuda graphs"),
        ("vit", "thresholds", "tensorrt"),
        ("bert", "fixed", "jetson-xavier-nx"),
        ("vit", "fixed", "cuda graphs"),
    ],
)
def test_backends_agree(name, policy, target):
    assert_agrees(models.routed(name, POLICIES[policy]), target, name)


@pytest.mark.parametrize("target", ["onnxruntime", "jetson-xavier-nx", "cuda graphs"])
def test_tokens_settle_with_their_own_answers(target):
    assert_agrees(models.routed("tagger", SETTLING), target, "bert")


@pytest.mark.parametrize(("name", "policy"), [("tagger", SETTLING), ("bert", POLICIES["fixed"])])
def test_in_int8_a_row_does_not_depend_on_its_batch(name, policy):
    engine = Target(precision="int8", threads=1).build(models.routed(name, policy)).engine
    feed = models.feed("bert", lengths := [11, 4, 7, 1])
    together = engine.run(feed)["logits"]
    for row, length in enumerate(lengths):
        (alone,) = engine.run({key: array[row, None, :length] for key, array in feed.items()})[
            "logits"
        ]
        np.testing.assert_allclose(alone, together[row, : len(alone)], atol=1e-4)


@pytest.mark.parametrize("policy", POLICIES)
def test_a_row_is_the_same_alone_and_padded_on_either_side(policy):
    engine = TorchEngine(models.routed("own", POLICIES[policy]))
    feed = models.feed("own", [11, 4, 7, 1])
    for flipped in (False, True):
        batch = {key: array[:, ::-1].copy() if flipped else array for key, array in feed.items()}
        together = engine.run(batch)["output"]
        for row, real in enumerate(~batch["pad_mask"]):
            alone = engine.run({key: array[row, real][None] for key, array in batch.items()})
            np.testing.assert_allclose(alone["output"][0], together[row], atol=1e-4)


def test_tokens_that_pass_by_are_unchanged_and_stay_visible():
    captured, inputs = models.program("bert"), models.inputs("bert", [9, 6])
    start = captured.embed(inputs)
    everyone = captured.body[0](start).hidden
    (top,) = apply_policy(captured, Policy(Chain([0]), Skip(0, Hash(), keep=0.5))).body
    hidden, depths, _ = top.route(top.given(start))
    assert depths.sum(1).tolist() == [5, 3]
    expected = torch.where(depths.bool()[..., None], everyone, start.hidden)
    torch.testing.assert_close(hidden, expected, atol=1e-5, rtol=0)


def test_merging_copies_loses_nothing():
    captured = models.program("own")
    inputs = {"tokens": torch.tensor([[5, 9, 7, 9, 9, 7, 8, 9, 8]])}
    inputs["pad_mask"] = inputs["tokens"] == 0
    merged = apply_policy(captured, Policy(Merge("0-3", [3 / 8] * 4)))
    torch.testing.assert_close(merged(inputs).answers, captured(inputs).answers, atol=1e-4, rtol=0)
    fewer = apply_policy(captured, Policy(Merge("0-3", [2 / 8] * 4)))
    assert not torch.allclose(fewer(inputs).answers[0], captured(inputs).answers[0], atol=1e-3)


def test_focus_moves_a_tokens_weight_from_its_size_to_the_attention_that_it_gets():
    start = models.program("vit").embed(models.inputs("vit", [1, 1]))

    def weights(focus):
        merge = apply_policy(models.program("vit"), Policy(Merge("0-3", 0.5, focus))).body[0]
        given = merge.given(start)
        sizes = 1.0 + torch.arange(given["mask"].shape[1]).expand(2, -1)
        return merge.span[0].attend(given | {"sizes": sizes})[1], sizes

    attention, sizes = weights(1)
    torch.testing.assert_close(attention.sum(1), torch.ones(2))
    torch.testing.assert_close(weights(0.5)[0], (attention * sizes).sqrt())


def test_unsure_rows_get_the_dense_answer_and_the_weights_are_stored_once():
    model, inputs = models.model("vit"), models.inputs("vit", [1] * 12)
    fast, dense = (depthc.compile(model, p) for p in ([Merge("0-3", 0.2), Retry(0.8)], None))
    trace, expected = fast.trace(**inputs), dense.trace(**inputs)
    again = torch.tensor([path == [0, 1, 2, 3] * 2 for path in trace.paths])
    assert 0 < again.sum() < len(again)
    torch.testing.assert_close(
        trace.outputs.logits[again], expected.outputs.logits[again], atol=1e-4, rtol=0
    )
    assert min(trace.flops) < expected.flops[0] < max(trace.flops)
    sizes = [(built.folder / "model.onnx.data").stat().st_size for built in (fast, dense)]
    assert sizes[0] < 1.05 * sizes[1]


def test_routing_of_a_fixed_size_never_asks_the_host():
    program = models.routed("vit", Policy(Skip(0, Hash(), keep=0.5), Merge("1-3", 0.3)))
    engine = engine_of(program, "cuda graphs")
    engine.run(models.feed("vit", [1, 1]))
    assert (engine.calls, engine.round_trips) == (1, 0)


def test_the_trace_has_each_tokens_depth_and_the_flops_that_ran(tmp_path):
    depthc.compile(models.model("tagger"), SETTLING).save(tmp_path)
    feed = models.feed("bert", [9, 3])
    trace = depthc.load(tmp_path).trace(**feed)
    assert [len(depths) for depths in trace.depths] == [9, 3]
    assert [max(depths) for depths in trace.depths] == [len(path) for path in trace.paths]
    one = {key: torch.tensor(array[:1]) for key, array in feed.items()}
    program = models.routed("tagger", SETTLING)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        program(one)
    assert trace.flops[0] == pytest.approx(counter.get_total_flops(), rel=0.01)


@functools.cache
def windows():
    config = hf.SwinConfig(
        image_size=16, patch_size=2, embed_dim=8, depths=[2], num_heads=[2], window_size=4
    )
    return hf.SwinForImageClassification(config).eval()


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (lambda: [Skip(0, Hash(), per_token=True), Skip(1, Hash())], "every rule must have one"),
        (lambda: [Exit(0, linear(0), 0, per_token=True)], "for rows of one token"),
        (lambda: [Merge("0-1", [0.3, 0.5])], "never rise"),
        (lambda: [Merge("0-1", 0.5, focus=0)], "focus must be above 0"),
        (lambda: [Merge("0-1", 0.5, focus=[0.5])], "each of 2 blocks"),
        (lambda: [Skip(0, Hash(), keep=0)], "keep must be a share"),
        (lambda: [Retry(1), Retry(2)], "one Retry"),
    ],
)
def test_refusals(rules, message):
    with pytest.raises(PolicyError, match=message):
        apply_policy(models.program("bert"), Policy(*rules()))


def test_windows_cannot_be_merged():
    with pytest.raises(PolicyError, match="the number or the order of its tokens"):
        depthc.compile(windows(), Merge("0-1", 0.5))
