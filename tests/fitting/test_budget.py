import copy

import numpy as np
import pytest
import torch

import depthc
from depthc import Budget
from depthc.backends.onnx import quantize
from depthc.errors import DataError, PolicyError
from tests import models, sentiment

pytestmark = pytest.mark.usefixtures("any_speed")


def compile_budget(budget, model=None, **options):
    model = model or sentiment.model()
    return depthc.compile(model, budget, processor=sentiment.tokenizer(), **options)


@torch.no_grad()
def on_new_rows(fast, model=None, inputs=None):
    inputs = inputs or sentiment.encode(sentiment.texts(500, seed=99))
    trace = fast.trace(**inputs)
    return trace, trace.outputs.logits, (model or sentiment.model())(**inputs).logits


def mean_depth(trace):
    return np.mean([len(path) for path in trace.paths])


@pytest.mark.parametrize(
    "options",
    [{}, {"precision": "int8"}, pytest.param({"target": "torch"}, marks=pytest.mark.slow)],
    ids=["fp32", "int8", "torch"],
)
def test_without_labels_it_saves_blocks_and_keeps_the_promise(options, tmp_path):
    before = copy.deepcopy(sentiment.model().state_dict())
    fast = compile_budget(Budget(sentiment.texts(1000, seed=1)), **options)
    trace, found, expected = on_new_rows(fast)
    assert mean_depth(trace) < sentiment.DEPTH * 0.7
    assert (found.argmax(-1) == expected.argmax(-1)).float().mean() >= 0.98
    assert (found.softmax(-1) - expected.softmax(-1)).abs().mean() < 0.05  # Calibrated.
    findings = fast.report["budget"]
    assert (findings["test"], findings["holdout"]["rows"]) == ("exact binomial", 500)
    assert findings["worst_loss"] <= 0.02
    torch.testing.assert_close(sentiment.model().state_dict(), before, rtol=0, atol=0)

    fast.save(tmp_path / "fast")
    again = depthc.compile(sentiment.model(), tmp_path / "fast", **options)
    assert on_new_rows(again)[0].paths == trace.paths


def test_with_labels_it_promises_the_metric():
    budget = Budget(
        sentiment.texts(400, seed=1), holdout=sentiment.rows(400, seed=2), max_drop=0.02
    )
    findings = compile_budget(budget).report["budget"]
    assert findings["test"] == "approximate paired bootstrap"
    assert findings["holdout"]["metric"] == "accuracy"
    assert findings["holdout"]["drop"] < findings["worst_loss"] <= 0.02
    assert findings["flops_share"] < 0.8


def test_multi_label_pairs():
    model = copy.deepcopy(sentiment.model())
    model.config.problem_type = "multi_label_classification"
    pairs = [(text, "the plot") for text in sentiment.texts(1300, seed=1)]
    fast = compile_budget(Budget(pairs[:1000], min_agreement=0.95), model)
    inputs = sentiment.encode(pairs[1000:])
    trace, found, expected = on_new_rows(fast, model, inputs)
    assert mean_depth(trace) < sentiment.DEPTH * 0.8
    assert ((found > 0) == (expected > 0)).all(-1).float().mean() >= 0.95
    assert isinstance(fast.predict(pairs[:1])[0]["label"], list)


def test_idle_blocks_before_the_answer_is_known_are_skipped():
    model = copy.deepcopy(sentiment.model())
    idle = copy.deepcopy(model.bert.encoder.layer[0])
    for half in (idle.attention.output, idle.output):
        half.dense.weight.data.zero_(), half.dense.bias.data.zero_()
        half.LayerNorm.reset_parameters()
    model.bert.encoder.layer.insert(0, idle)
    fast = compile_budget(Budget(sentiment.texts(1000, seed=1)), model)
    trace, found, expected = on_new_rows(fast, model)
    assert sum(0 in path for path in trace.paths) < 0.1 * len(trace.paths)
    assert (found.argmax(-1) == expected.argmax(-1)).float().mean() >= 0.98


def test_without_a_measured_gain_the_user_gets_the_dense_model_and_the_reason(monkeypatch):
    monkeypatch.setattr("depthc.fitting.judge.MIN_SPEEDUP", float("inf"))
    fast = compile_budget(Budget(sentiment.texts(400, seed=1)))
    assert mean_depth(on_new_rows(fast)[0]) == sentiment.DEPTH
    assert fast.report["budget"]["summary"][0].startswith(
        "This is the dense model, because the best"
    )


def test_if_int8_alone_breaks_the_promise_the_user_gets_fp32(monkeypatch):
    monkeypatch.setattr(quantize, "WEIGHT_LIMIT", 0.4)  # Every weight rounds to zero.
    fast = compile_budget(Budget(sentiment.texts(400, seed=1)), precision="int8")
    _, found, expected = on_new_rows(fast)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert fast.manifest.precision == "fp32"
    assert "with every block in int8" in fast.report["budget"]["dense_because"]


FEW = sentiment.texts(100, seed=1)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Budget([]), DataError, "empty"),
        (lambda: Budget(FEW), DataError, "has 100, and needs at least 181"),
        (lambda: Budget(FEW * 9), DataError, r"has 100 \(800 repeated rows count once\)"),
        (lambda: Budget(FEW, holdout=FEW[:50]), DataError, "holdout has 50.*at least 149"),
        (lambda: Budget(FEW, holdout=FEW, confidence=0.5), DataError, "0 that are not in the hold"),
        (lambda: Budget(FEW, max_drop=0.01), DataError, "needs labels"),
        (lambda: Budget(sentiment.rows(99, 1), max_drop=0.01), DataError, "299 to test on"),
        (lambda: Budget(FEW, min_agreement=98), PolicyError, "between 0 and 1"),
        (lambda: Budget(FEW, confidence=0.2), PolicyError, "at least 0.5"),
    ],
)
def test_bad_budgets_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        depthc.compile(models.model("distilbert"), make(), processor=sentiment.tokenizer())


def test_budget_needs_a_classifier_and_its_tokenizer():
    with pytest.raises(PolicyError, match="processor="):
        depthc.compile(models.model("bert"), Budget(FEW))
    with pytest.raises(PolicyError, match=r"last_hidden_state.*with a head"):
        compile_budget(Budget(FEW), models.model("bert").bert)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_fitting_uses_the_gpu_and_leaves_the_model_on_the_cpu():
    torch.cuda.reset_peak_memory_stats()
    fast = compile_budget(Budget(sentiment.texts(1000, seed=1)), target="torch")
    assert torch.cuda.max_memory_allocated() > 0
    assert all(parameter.is_cpu for parameter in sentiment.model().parameters())
    assert mean_depth(on_new_rows(fast)[0]) < sentiment.DEPTH * 0.7
