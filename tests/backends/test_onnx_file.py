"""What is in the ONNX file, and what ONNX Runtime's own profile says that it runs."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from depthc import Chain, Exit, Loop, Merge, Policy, Skip
from depthc.backends.onnx.lower import lower, write_model
from depthc.backends.torch import TorchEngine
from depthc.passes.pipeline import apply_policy
from tests import models
from tests.models import CLASSES, Hash, LongerThan


def program(*rules, name="bert"):
    return apply_policy(models.program(name), Policy(*rules))


def profile(folder, lengths):
    """For each block that ran, its kernels as (op type, shape of the first input)."""
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    session.run(None, models.feed("bert", lengths))
    kernels = {}
    for event in json.loads(Path(session.end_profiling()).read_text()):
        if event["cat"] == "Node" and (block := re.match(r"block(\d+)/", event["name"])):
            (shape,) = event["args"]["input_type_shape"][0].values()
            kernels.setdefault(int(block[1]), []).append((event["args"]["op_name"], shape))
    return kernels


def tokens_multiplied(kernels):
    products = [shape for op, shape in kernels if "MatMul" in op or "Gemm" in op]
    return {int(np.prod(shape[:-1])) for shape in products}


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_skipped_blocks_kernels_do_not_run(tmp_path, precision):
    write_model(program(Skip(1, LongerThan(5))), tmp_path, precision=precision)
    assert set(profile(tmp_path, [3, 4])) == {0, 2, 3}
    assert set(profile(tmp_path, [8, 9])) == {0, 1, 2, 3}
    mixed = profile(tmp_path, [3, 9, 4])
    assert tokens_multiplied(mixed[0]) == {3 + 9 + 4}  # No padding.
    assert tokens_multiplied(mixed[1]) == {9}
    assert tokens_multiplied(mixed[3]) == {3 + 9 + 4, 3}  # Then one token a row.
    assert {"Attention", "BiasGelu", "LayerNormalization"} <= {op for op, _ in mixed[1]}


def test_routing_of_a_fixed_size_multiplies_no_padding_and_no_filler(tmp_path):
    write_model(program(Skip(0, Hash(), keep=0.5), Merge("1-2", [0.5, 0.25])), tmp_path, "fp32")
    kernels = profile(tmp_path, [13, 5, 9])
    weighted = {
        block: [(op, shape) for op, shape in own if shape[:1] == [1]]
        for block, own in kernels.items()
    }
    assert tokens_multiplied(weighted[0]) == {13 + 5 + 9, 7 + 3 + 5}
    assert tokens_multiplied(weighted[1]) == {13 + 5 + 9, 7 + 3 + 5, 4 + 2 + 3}
    assert [shape[:2] for op, shape in kernels[0] if op == "Attention"] == [[3, 7]]


@pytest.mark.parametrize("lengths", [[13], [13, 5, 9]])
def test_a_token_that_passes_by_has_no_query(tmp_path, lengths):
    routed = program(Skip(1, Hash(), per_token=True))
    write_model(routed, tmp_path, "fp32")
    takers = TorchEngine(routed).run(models.feed("bert", lengths))["depthc_route"].sum((1, 2))
    assert 0 < takers.min() <= takers.max() < max(lengths)
    kernels = profile(tmp_path, lengths)[1]
    assert tokens_multiplied(kernels) == {sum(lengths), takers.sum()}
    assert [shape[1] for op, shape in kernels if op == "Attention"] == [takers.max()]


class SureOfShortRows(LongerThan):
    def forward(self, hidden, mask):
        return (~super().forward(hidden, mask))[:, None] * hidden.new_tensor([9.0, 0.0, 0.0])


def test_one_hard_row_costs_the_easy_rows_no_blocks(tmp_path):
    write_model(program(Exit(0, SureOfShortRows(5), 1.0)), tmp_path, precision="fp32")
    assert set(profile(tmp_path, [4] * 32)) == {0}
    kernels = profile(tmp_path, [4] * 15 + [9] + [4] * 16)
    assert tokens_multiplied(kernels[1]) == tokens_multiplied(kernels[2]) == {9}
    assert [shape[0] for op, shape in kernels[2] if op == "Attention"] == [1]


def weight_bytes(*rules, name="bert", precision="fp32"):
    initializers = lower(
        program(*rules, name=name), precision=precision
    ).graph.initializers.values()
    return sum(value.const_value.nbytes for value in initializers if len(value.shape) == 2)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_weights_are_stored_once_and_only_if_used(precision):
    one, two = (
        weight_bytes(Chain("1"), precision=precision),
        weight_bytes(Chain("1,2"), precision=precision),
    )
    block = (4 * 32 * 32 + 2 * 32 * 48) * (1 if precision == "int8" else 4)
    assert two - one == block
    assert weight_bytes(Chain("1x4"), precision=precision) == one
    assert weight_bytes(Chain("1"), Loop(1, LongerThan(1), cap=4), precision=precision) == one


def test_albert_keeps_its_shared_weights_shared():
    assert weight_bytes(Chain("0-1"), name="albert") == weight_bytes(Chain("0"), name="albert")


def test_the_file_is_valid_and_has_real_control_flow(tmp_path):
    rules = Skip(0, Hash()), Loop(1, Hash(), 2), Exit(2, Hash(CLASSES), 0.5)
    write_model(program(*rules), tmp_path, precision="fp32")
    onnx.checker.check_model(tmp_path / "model.onnx")
    graph = onnx.load(tmp_path / "model.onnx").graph
    assert {"If", "Loop"} <= {node.op_type for node in graph.node}
    assert [value.name for value in graph.input] == ["input_ids", "attention_mask"]
    assert [value.name for value in graph.output] == ["logits", "depthc_route"]


def test_many_exits_do_not_nest(tmp_path):
    write_model(program(Chain("0x50"), Exit(0, Hash(CLASSES), 3)), tmp_path, precision="fp32")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert session.run(["depthc_route"], models.feed("bert", [4]))[0].shape == (1, 50)
