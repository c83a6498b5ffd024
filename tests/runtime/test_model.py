import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch

import depthc
from depthc.errors import BackendError, InputError, PolicyError
from tests import models, sentiment


def test_called_like_the_model_with_torch_or_numpy(gated):
    inputs = models.inputs("bert", (9, 8))
    inputs["token_type_ids"] = inputs["attention_mask"].clone()
    expected = models.model("bert")(**inputs).logits
    torch.testing.assert_close(gated(**inputs).logits, expected, rtol=1e-4, atol=1e-4)
    as_numpy = gated(**{name: tensor.int().numpy() for name, tensor in inputs.items()})
    assert isinstance(as_numpy["logits"], np.ndarray)
    np.testing.assert_allclose(as_numpy[0], expected.detach(), atol=1e-4)


def test_inputs_that_the_model_lets_one_leave_out(gated):
    ids = models.inputs("bert", (9,))["input_ids"]
    expected = models.model("bert")(ids).logits
    torch.testing.assert_close(gated(ids).logits, expected, rtol=1e-4, atol=1e-4)


def test_segment_ids_are_ignored_only_if_the_model_ignores_them():
    inputs = sentiment.tokenizer()("good", "bad", return_tensors="pt")
    model = models.model("distilbert")
    found = depthc.compile(model, None, target="torch")(**inputs).logits
    torch.testing.assert_close(found, model(**inputs).logits)
    without = depthc.compile(
        models.model("bert"), None, example_inputs=models.inputs("bert"), target="torch"
    )
    with pytest.raises(InputError, match="Unexpected input 'token_type_ids'"):
        without(**inputs)


def test_trace_gives_each_rows_path_and_flops(gated):
    trace = gated.trace(**models.inputs("bert", (3, 9, 3)))
    assert trace.paths == [[0, 2, 3], [0, 1, 2, 3], [0, 2, 3]]
    assert trace.flops[0] == trace.flops[2] < trace.flops[1] / 2


def test_predict_keeps_the_order_and_flags_cut_text(gated):
    texts = ["good " * 100, "bad", ("a good film", "the plot was dull")]
    answers = gated.predict(texts)
    assert [answer["path"] for answer in answers] == [[0, 1, 2, 3], [0, 2, 3], [0, 1, 2, 3]]
    assert ["truncated" in answer for answer in answers] == [True, False, False]
    pair = sentiment.tokenizer()(*texts[2], return_tensors="pt")
    expected = models.model("bert")(**pair).logits.softmax(-1)[0]
    assert answers[2]["label"] == f"LABEL_{int(expected.argmax())}"
    assert answers[2]["score"] == pytest.approx(expected.max().item(), abs=1e-4)


ONES = np.ones((2, 5), np.int64)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"input_ids": np.ones((1, 41), int)}, "at most 40. Tokenize with truncation"),
        ({"input_ids": ONES[0]}, r"expected \[batch, length\]"),
        ({"input_ids": ONES[:0]}, "batch must be at least 1"),
        ({"input_ids": ONES, "attention_mask": ONES[:, :4]}, "other inputs have a length of 5"),
        ({"input_ids": ONES * 0.5}, "holds float64; expected int64"),
        ({"input_ids": [[1, 2], [3]]}, "padding=True"),
        ({"input_ids": ONES * 999}, "own tokenizer"),
        ({"attention_mask": ONES}, "'input_ids' is missing"),
        ({"input_ids": ONES, "position_ids": ONES}, "Unexpected input 'position_ids'"),
    ],
)
def test_bad_tensors_are_refused_by_name(gated, inputs, message):
    with pytest.raises(InputError, match=message):
        gated(**inputs)


def test_plain_onnx_runtime_runs_the_saved_file(gated, tmp_path):
    gated.save(tmp_path / "fast")
    inputs = dict(
        sentiment.tokenizer()(["bad", "a very good film"], padding=True, return_tensors="np")
    )
    session = onnxruntime.InferenceSession(tmp_path / "fast" / "model.onnx")
    np.testing.assert_allclose(
        session.run(["logits"], inputs)[0], gated(**inputs).logits, atol=1e-6
    )


def test_load_imports_no_torch(gated, tmp_path):
    gated.save(tmp_path / "fast")
    code = (
        "import sys, depthc; fast = depthc.load(sys.argv[1]);"
        "print(fast.predict('bad')[0]['path']);"
        "print(fast.program); assert not {'torch', 'transformers', 'onnx'} & set(sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path / "fast"], text=True)
    assert printed == f"[0, 2, 3]\n{gated.program}\n"


def test_the_torch_target_saves_an_ordinary_artifact(tmp_path):
    inputs = models.inputs("own", (3, 9))
    policy = depthc.Skip(1, models.LongerThan(5))
    fast = depthc.compile(models.model("own"), policy, example_inputs=inputs, target="torch")
    fast.save(tmp_path / "fast")
    loaded = depthc.load(tmp_path / "fast")
    assert loaded.trace(**inputs).paths == fast.trace(**inputs).paths == [[0, 2, 3], [0, 1, 2, 3]]
    torch.testing.assert_close(loaded(**inputs), fast(**inputs), rtol=1e-4, atol=1e-4)


def test_an_artifacts_policy_suits_its_own_model_only(gated, tmp_path):
    gated.save(tmp_path / "fast")
    policy = depthc.Policy.load(tmp_path / "fast", modules=[models.LongerThan(0)])
    again = depthc.compile(models.build("bert"), policy, target="torch")
    assert again.trace(**models.inputs("bert", (3, 9))).paths == [[0, 2, 3], [0, 1, 2, 3]]
    other = models.build("bert")
    other.classifier.bias.data += 1
    with pytest.raises(PolicyError, match="made for another model"):
        depthc.compile(other, policy)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "tpu"}, "expected onnxruntime or torch"),
        ({"precision": "int4"}, "int4 is for language models"),
        ({"precision": "fp16"}, "expected fp32 or int8"),
        ({"target": "torch", "precision": "int8"}, "expected fp32"),
        ({"threads": 0}, "threads must be"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(BackendError, match=message):
        depthc.compile(models.model("bert"), None, **options)
