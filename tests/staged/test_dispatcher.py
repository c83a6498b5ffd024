"""Staged artifacts against the interpreter, on the engines that need no GPU."""

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import depthc
from depthc import Chain, Policy, Shapes, Skip
from depthc.backends.staged.torch import staged_on_torch
from depthc.backends.target import Target
from depthc.backends.torch import TorchEngine
from depthc.errors import BackendError, InputError
from depthc.passes.pipeline import apply_policy
from depthc.runtime.staged.dispatcher import LOWERINGS, Dispatcher
from depthc.runtime.staged.onnxruntime import OnnxRuntimeStages
from depthc.sources import SourceModel
from tests import decoders, models
from tests.backends.test_agreement import assert_same, policies
from tests.staged.programs import SHAPES, assert_agrees, program, written

JETSON = "jetson-xavier-nx"
CASES = [
    ("bert", "every op", "tensorrt", "fp32"),
    ("bert", "every op", JETSON, "fp16"),
    ("bert", "cheap gates", JETSON, "int8"),
    ("vit", "every op", JETSON, "fp32"),
    ("own", "halves", "tensorrt", "fp16"),
    ("modernbert", "halves", JETSON, "fp32"),
    ("llama", "by token", "tensorrt", "fp16"),
    ("gemma3", "by token", JETSON, "fp32"),
    ("gpt2", "by prompt", JETSON, "fp32"),
]


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_both_lowerings_on_onnx_runtime(case):
    folder, schedule = written(*case)
    for lowering in LOWERINGS:
        stages = OnnxRuntimeStages(folder, schedule, 1)
        engine = Dispatcher(stages, schedule, program(*case[:2]).signature, lowering)
        assert_agrees(engine, *case[:2], case[3])
        assert (schedule.single in stages._sessions) == (lowering == "single")


@pytest.mark.parametrize("case", [case[:2] for case in CASES if case[3] == "fp32"], ids="-".join)
def test_torch_stages(case):
    assert_agrees(staged_on_torch(program(*case), "fp32", SHAPES, "cpu"), *case)


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(policy=policies(), lengths=st.lists(st.integers(1, 30), min_size=1, max_size=24))
def test_drawn_programs_and_shapes(policy, lengths):
    drawn, feed = apply_policy(models.program("bert"), policy), models.feed("bert", lengths)
    assert_same(
        staged_on_torch(drawn, "fp32", SHAPES, "cpu").run(feed), TorchEngine(drawn).run(feed)
    )


@pytest.mark.parametrize("name", ["bert", "vit"])
def test_an_output_for_each_token_keeps_its_length(name):
    source = SourceModel(getattr(models.model(name), name))
    plain, feed = apply_policy(source.capture(None, None), Policy()), models.feed(name, (5, 5))
    feed = plain.signature.prepare(feed)
    assert_same(
        staged_on_torch(plain, "fp32", SHAPES, "cpu").run(feed), TorchEngine(plain).run(feed)
    )


def test_a_language_model_in_int8_has_int8_weights_and_stages_alone():
    folder, schedule = written("llama", "tokens", "tensorrt", "int8")
    kinds = {node.op_type for node in onnx.load(folder / "stage-0.onnx").graph.node}
    assert ("DequantizeLinear" in kinds, "QuantizeLinear" in kinds, schedule.single) == (
        True,
        False,
        None,
    )
    stages = OnnxRuntimeStages(folder, schedule, 1)
    assert_agrees(
        Dispatcher(stages, schedule, program("llama", "tokens").signature),
        "llama",
        "tokens",
        "int8",
    )


def test_a_skip_costs_no_round_trip(monkeypatch):
    monkeypatch.setattr("depthc.backends.staged.plan._CHEAP_GATE", 1)
    skips = [Skip(block, models.LongerThan(3 * block)) for block in range(4)]
    engine = staged_on_torch(
        apply_policy(models.program("bert"), Policy(*skips)), "fp32", SHAPES, "cpu"
    )
    for length, blocks in ((2, 1), (5, 2), (8, 3)):
        before = engine.round_trips
        assert engine.run(models.feed("bert", [length]))["depthc_route"].sum() == blocks
        assert engine.round_trips - before == 1 + blocks


def test_the_xaviers_graphs_are_opset_17_with_int32_inputs_and_no_branch():
    folder, schedule = written("bert", "every op", JETSON, "fp16")
    for number, stage in enumerate(schedule.stages):
        model = onnx.load(folder / stage.file, load_external_data=False)
        kinds = {node.op_type for node in model.graph.node}
        assert (model.ir_version, [(o.domain, o.version) for o in model.opset_import]) == (
            8,
            [("", 17)],
        )
        assert all(
            v.type.tensor_type.elem_type != onnx.TensorProto.INT64 for v in model.graph.input
        )
        assert "LayerNormalization" not in kinds
        assert kinds & {"If", "Loop"} == ({"If", "Loop"} if number == schedule.single else set())


def test_weights_are_stored_once(tmp_path):
    def size(policy):
        fast = depthc.compile(models.model("bert"), policy, target="tensorrt")
        return (fast.folder / "model.onnx.data").stat().st_size

    assert size([Chain("0-3,1,0-3"), Skip(2, models.LongerThan(3))]) < 1.05 * size(None)


def test_fp16_keeps_a_large_stream_and_its_sums_in_fp32():
    model = decoders.model.__wrapped__("llama")
    with torch.no_grad():
        model.model.embed_tokens.weight = nn.Parameter(model.model.embed_tokens.weight * 1e4)
    ids = decoders.prompts([7])["input_ids"]
    found = depthc.compile(model, None, target=JETSON, precision="fp16")(ids).logits
    torch.testing.assert_close(found, model(ids).logits, atol=0.02, rtol=0)


def test_an_overflow_in_fp16_is_refused_though_it_changes_the_route():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    example = {"input": torch.full((2, 3, 4), 1e6)}
    with pytest.raises(BackendError, match="in fp16 and the interpreter disagree"):
        depthc.compile(
            model, Skip(1, Finite()), example_inputs=example, target=JETSON, precision="fp16"
        )


class Finite(nn.Module):
    def forward(self, hidden):
        return hidden.abs().amax((1, 2)) < 1e30


class Rounds(nn.Linear):
    def forward(self, x):
        return super().forward(x).isinf() + x


def test_what_a_target_cannot_do_is_refused_by_name(tmp_path, capsys):
    with pytest.raises(BackendError, match=f"In block 0: the target {JETSON} has no IsInf"):
        model = nn.Sequential(Rounds(4, 4), Rounds(4, 4))
        depthc.compile(model, None, example_inputs={"input": torch.ones(2, 4)}, target=JETSON)
    with pytest.raises(BackendError, match="Block 0 chooses experts"):
        Target("tensorrt").build(apply_policy(decoders.program("olmoe"), Policy()))
    fast = depthc.compile(models.model("bert"), None, target=JETSON, shapes=Shapes(max_length=12))
    with pytest.raises(InputError, match="length of at most 12"):
        fast(np.ones((1, 13), int))
    with pytest.raises(InputError, match="the model's are 0 to 59"):
        fast(np.array([[2**32 + 5]]))
    with pytest.raises(BackendError, match="fp16 needs a GPU"):
        depthc.compile(models.model("bert"), None, target="torch", precision="fp16")
