import copy

import numpy as np
import pytest
import torch
from torch.nn.utils import prune

import depthc
from depthc import Chain, Policy, Skip, Weights
from depthc.errors import DataError, PolicyError, TrainingError
from tests import models, sentiment
from tests.sentiment import DEPTH

ROWS = sentiment.rows(400, seed=1)
NEW = sentiment.rows(200, seed=2)
INPUTS = sentiment.encode([row["text"] for row in NEW])


def train(data=ROWS, model=None, **settings):
    options = {"processor": sentiment.tokenizer(), "target": "torch", "batch_size": 16}
    return depthc.train(model or sentiment.model(), data, **options | settings)


def accuracy(model):
    return np.mean(model(**INPUTS).logits.argmax(-1).numpy() == [row["label"] for row in NEW])


def new_weights(fast):
    rules = Policy.load(fast.folder).rules
    return next((rule.tensors for rule in rules if isinstance(rule, Weights)), {})


def test_by_default_it_trains_a_gate_on_every_block_toward_60_percent(tmp_path):
    before = copy.deepcopy(sentiment.model().state_dict())
    fast = train(target="onnxruntime")
    found = fast.report["training"]
    assert found["flops_share"] == pytest.approx(0.6, abs=0.15)
    assert len(found["gates"]) == DEPTH
    assert found["added_parameters"] == DEPTH * (64 * 64 + 64 + 64 + 1)
    assert accuracy(fast) >= accuracy(sentiment.model()) - 0.05
    torch.testing.assert_close(sentiment.model().state_dict(), before, rtol=0, atol=0)

    fast.save(tmp_path / "fast")
    again = depthc.compile(sentiment.model(), tmp_path / "fast")
    assert torch.equal(again(**INPUTS).logits, fast(**INPUTS).logits)


def test_a_larger_penalty_runs_fewer_blocks():
    runs = [train(penalty=size, epochs=2, gate_learning_rate=2e-3) for size in (0.02, 0.5)]
    few, fewer = (run.report["training"]["mean_blocks"] for run in runs)
    assert DEPTH > few > fewer


def test_a_frozen_backbone_needs_no_labels_and_stores_no_weights():
    fast = train(sentiment.texts(400, seed=1), backbone="frozen", flops=0.7)
    assert not new_weights(fast)
    assert fast.report["training"]["flops_share"] == pytest.approx(0.7, abs=0.15)


def test_lora_is_merged_into_changes_of_rank_8():
    weights = new_weights(train(backbone="lora", epochs=1, learning_rate=1e-3))
    name = "bert.encoder.layer.2.intermediate.dense.weight"
    change = weights[name] - sentiment.model().state_dict()[name]
    assert torch.linalg.matrix_rank(change, rtol=1e-3) == 8
    assert not any("embeddings" in name or "lora" in name for name in weights)


@pytest.mark.parametrize(
    ("method", "program", "trains"),
    [
        ("truncate", "blocks 0-2 (", True),
        ("layerdrop", "blocks 0,2,4 (", True),
        ("reorder", "blocks 0-1,4,3,2,5 (", False),
        ("parallel", "average blocks 2-4 side by side", False),
        ("half-gates", "skip block 4 feed_forward unless SemanticGate", True),
        ("loop", "loop block 2 while SemanticGate > 0, at most 3 turns", True),
    ],
)
def test_each_method_gives_its_program(method, program, trains):
    fast = train(method=method, flops=0.7 if method == "loop" else 0.5, epochs=2)
    assert program in str(fast.program)
    assert bool(new_weights(fast)) == trains


@pytest.mark.parametrize(("method", "backbone"), [("shortgpt", "frozen"), ("angular", "lora")])
def test_pruning_methods_drop_the_block_that_does_nothing(method, backbone):
    model = copy.deepcopy(sentiment.model())
    for half in (model.bert.encoder.layer[3].attention.output, model.bert.encoder.layer[3].output):
        half.dense.weight.data.zero_(), half.dense.bias.data.zero_()
        half.LayerNorm.reset_parameters()
    fast = train(model=model, method=method, flops=0.85, epochs=0.2)
    assert fast.trace(**INPUTS).paths[0] == [0, 1, 2, 4, 5]
    assert fast.report["training"]["recipe"]["backbone"] == backbone


@pytest.mark.parametrize("method", ["entropy", "patience"])
def test_exit_methods_meet_the_share_and_give_a_curve(method):
    fast = train(method=method, flops=0.5, epochs=2, target="onnxruntime")
    found = fast.report["training"]
    depths = [point["mean_blocks"] for point in found["curve"]]
    assert len(set(depths)) > 2
    nearest = min(depths, key=lambda depth: abs(depth - DEPTH / 2))
    assert found["mean_blocks"] == pytest.approx(nearest, abs=0.3)  # It was set on other rows.
    assert found["curve"][found["point"]]["mean_blocks"] == pytest.approx(found["mean_blocks"])
    safest = depthc.compile(sentiment.model(), Policy.load(fast.folder).at(0), target="torch")
    assert np.mean([len(path) for path in safest.trace(**INPUTS).paths]) > DEPTH - 0.5


def test_a_policy_of_ones_own_is_trained_in_a_copy():
    torch.manual_seed(0)
    gate = depthc.PooledLinear(64)
    gate.linear.bias.data.fill_(-2)  # It starts shut, and has to be opened.
    before = gate.linear.weight.clone()
    fast = train(policy=[Chain("0-3"), Skip(1, gate), Skip(2, gate)], flops=0.5, epochs=2)
    first, second = (r.gate for r in Policy.load(fast.folder).rules if isinstance(r, Skip))
    assert torch.equal(gate.linear.weight, before)
    assert not torch.equal(first.linear.weight, second.linear.weight)
    assert not any("layer.4" in name for name in new_weights(fast))


def test_a_regression_on_pairs_is_scored_by_correlation():
    rows = [
        {"first": row["text"], "second": "the plot", "label": 1.5 + 2 * row["label"]}
        for row in ROWS
    ]
    model = sentiment.regressor()
    found = train(rows, model, method="truncate", learning_rate=2e-4).report["training"]["holdout"]
    assert (found["metric"], list(found["scores"])) == ("pearson", ["pearson", "spearman"])
    assert found["score"] > 0.5


@pytest.mark.parametrize("permanent", [True, False])
def test_a_pruned_model_stays_pruned(permanent):
    model = copy.deepcopy(sentiment.model())
    layer = model.bert.encoder.layer[0].intermediate.dense
    prune.l1_unstructured(layer, "weight", 0.5)
    pruned = layer.weight == 0
    if permanent:
        prune.remove(layer, "weight")
    fast = train(model=model, method="truncate", epochs=0.5, target="onnxruntime")
    name = "bert.encoder.layer.0.intermediate.dense.weight"
    weights = new_weights(fast)
    trained = weights[name] if permanent else weights[f"{name}_orig"] * layer.weight_mask
    assert torch.equal(trained == 0, pruned)
    assert not torch.equal(trained, layer.weight)
    assert f"{name}_mask" not in weights
    with pytest.raises(TrainingError, match="pruned"):
        train(model=model, backbone="lora")


def labelled(label):
    return [{**row, "label": label} for row in ROWS]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"data": [*ROWS, {"text": "dull", "label": 7}]}, DataError, r"data\[400\].*no label '7'"),
        ({"holdout": labelled("meh")[:9]}, DataError, "holdout.*no label 'meh'"),
        ({"data": labelled(1)}, DataError, r"one class only, \['positive'\]"),
        ({"data": ROWS[:10]}, DataError, "Too few rows"),
        ({"flops": 0.5, "penalty": 0.1}, TrainingError, "not both"),
        ({"flops": 60}, TrainingError, "flops must be a number from 0.01 to 0.99"),
        ({"method": "magic"}, TrainingError, "No method 'magic'.*truncate"),
        ({"backbone": "half"}, TrainingError, "No backbone 'half'"),
        ({"lr": 1}, TrainingError, "no setting 'lr'"),
        ({"method": "truncate", "penalty": 0.1}, TrainingError, "there are none"),
        ({"method": "loop", "flops": 0.2}, TrainingError, "20% of the FLOPs is out of reach"),
        ({"policy": Weights({})}, TrainingError, "Leave out"),
        ({"model": models.model("bert").bert}, PolicyError, "AutoModelForSequenceClassification"),
    ],
)
def test_bad_input_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        train(**arguments)
