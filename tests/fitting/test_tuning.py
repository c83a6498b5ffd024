import random

import numpy as np
import pytest
import torch

import depthc
from depthc import Budget, Checkpoints, Policy
from depthc.errors import DataError, PolicyError
from depthc.evaluation.data import Example
from depthc.fitting import augment, teaching
from depthc.fitting.subject import Subject
from depthc.policies.heads import LearningHead
from depthc.policies.rules import Weights
from depthc.sources import SourceModel
from depthc.training.learner import Learner
from tests import models, sentiment
from tests.fitting.test_budget import compile_budget, mean_depth, on_new_rows

TEXTS, HOLDOUT = sentiment.texts(300, seed=1), sentiment.rows(500, seed=2)


@pytest.fixture(scope="module", autouse=True)
def small_and_untimed():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("depthc.fitting.judge.MIN_SPEEDUP", 0)
        patch.setattr("depthc.fitting.row_exits.ENOUGH_TOKENS", 0)
        patch.setattr("depthc.fitting.workshop.Workshop.has_clock", False)
        patch.setattr("depthc.fitting.exits._LEAST_STEPS", 40)
        patch.setattr("depthc.fitting.tuning._JOINT_EPOCHS", 1)
        yield


def tuning(folder, data=TEXTS, **options):
    return Budget(data, holdout=HOLDOUT, tune=True, checkpoints=Checkpoints(folder, 0.5), **options)


@pytest.fixture(scope="module")
def tuned(small_and_untimed, tmp_path_factory):
    return compile_budget(tuning(tmp_path_factory.mktemp("checkpoints")))


def test_without_labels_it_beats_the_frozen_fit_and_leaves_the_model_alone(tuned):
    frozen = compile_budget(Budget(TEXTS, holdout=HOLDOUT))
    trace, found, expected = on_new_rows(tuned)
    assert mean_depth(trace) < mean_depth(on_new_rows(frozen)[0])
    assert [] in trace.paths
    assert (found.argmax(-1) == expected.argmax(-1)).float().mean() >= 0.98
    assert tuned.manifest.source.fingerprint == frozen.manifest.source.fingerprint


def test_every_point_of_the_curve_compiles_to_what_the_report_says(tuned):
    curve, policy = tuned.report["budget"]["curve"], Policy.load(tuned.folder)
    inputs = sentiment.encode([row["text"] for row in HOLDOUT])
    assert (curve[0]["mean_blocks"], curve[-1]["mean_blocks"]) == (sentiment.DEPTH, 0)
    for point in curve[:: len(curve) // 3] + curve[-1:]:
        moved = compile_budget(policy.at(point["point"]), target="torch")
        trace, found, expected = on_new_rows(moved, inputs=inputs)
        agreement = (found.argmax(-1) == expected.argmax(-1)).float().mean()
        assert mean_depth(trace) == pytest.approx(point["mean_blocks"], abs=0.03)
        assert agreement == pytest.approx(point["agreement"], abs=0.005)
    with pytest.raises(PolicyError, match=f"{len(curve) - 1}"):
        policy.at(len(curve))


def test_another_promise_and_precision_need_no_new_fit(tuned, monkeypatch):
    monkeypatch.delattr("depthc.fitting.fit.propose")
    budget = Budget(HOLDOUT, curve=tuned.folder, min_agreement=0.75)
    bolder = compile_budget(budget, precision="int8")
    assert bolder.report["budget"]["point"] >= tuned.report["budget"]["point"]
    # Where one head is enough for every row, the result is a plain, shorter model.
    assert "depthc_route" not in bolder.engine.run(
        bolder.encoder.feed(bolder.encoder.encode(TEXTS))
    )
    with pytest.raises(DataError, match="All of these rows fitted the curve"):
        compile_budget(Budget(TEXTS, curve=tuned.folder))


@pytest.mark.slow
def test_an_interrupted_fit_goes_on_to_the_same_curve(tuned, tmp_path, monkeypatch):
    forward, steps = Learner.forward, []

    def counted(self, batch, step):
        steps.append(batch.depth)
        if len(steps) == stop_at:
            raise KeyboardInterrupt
        return forward(self, batch, step)

    monkeypatch.setattr(Learner, "forward", counted)
    stop_at = 170
    with pytest.raises(KeyboardInterrupt):
        compile_budget(tuning(tmp_path))
    assert steps[-1] != 0  # It stopped in the joint stage.
    steps.clear()
    stop_at = None
    monkeypatch.setattr(
        teaching, "track", lambda batches, _: batches and pytest.fail("Asked again")
    )
    assert (
        compile_budget(tuning(tmp_path)).report["budget"]["curve"]
        == tuned.report["budget"]["curve"]
    )
    assert steps.count(0) == 1


def test_a_tuned_point_ships_new_blocks_and_the_same_embedding(tmp_path, monkeypatch):
    monkeypatch.setattr("depthc.fitting.row_exits._Families.frozen", never_safe)
    fast = compile_budget(tuning(tmp_path, sentiment.rows(300, seed=1), max_drop=0.02))
    assert fast.report["budget"]["tuned"]
    (weights,) = [rule for rule in Policy.load(fast.folder).rules if isinstance(rule, Weights)]
    own = sentiment.model().state_dict()
    assert not any(torch.equal(own[name], w) for name, w in weights.tensors.items() if w.ndim > 1)
    assert not any("embeddings" in name for name in weights.tensors)
    _, found, expected = on_new_rows(fast)
    assert (found.argmax(-1) == expected.argmax(-1)).float().mean() >= 0.97


def never_safe(self, heads, allowance):
    exits, evidence = self._exits(heads, self.checking)
    return self._candidates(depthc.policies.curve.Family([], exits), evidence, risk=1)


@pytest.mark.slow
def test_regression_on_pairs(tmp_path):
    pairs = [(text, "the plot") for text in sentiment.texts(1300, seed=1)]
    options = {"min_agreement": 0.9, "tune": True, "checkpoints": Checkpoints(tmp_path)}
    budget = Budget(pairs[:600], holdout=pairs[600:1100], **options)
    fast = compile_budget(budget, sentiment.regressor())
    new = sentiment.encode(pairs[1100:])
    trace, found, expected = on_new_rows(fast, sentiment.regressor(), new)
    assert mean_depth(trace) <= sentiment.DEPTH / 2
    assert np.corrcoef(found[:, 0], expected[:, 0])[0, 1] > 0.9


@pytest.mark.parametrize(
    ("label", "message"), [("neutral", "no label 'neutral'"), ("positive", "one class only")]
)
def test_bad_labels_are_refused_before_any_work(label, message, tmp_path, monkeypatch):
    monkeypatch.delattr("depthc.fitting.row_exits.observe")
    with pytest.raises(DataError, match=message):
        compile_budget(tuning(tmp_path, [{"text": text, "label": label} for text in TEXTS]))


def test_a_rewording_changes_a_word_alike_in_both_texts():
    source = SourceModel(models.model("bert"), sentiment.tokenizer())
    subject = Subject.of(source, models.program("bert"), "Budget")
    made = augment.rewordings(subject, [(Example(("zebra", "zebra"), None, ""), None)], 200)
    assert len(made) > 5
    assert all(first == second and first in sentiment.WORDS[5:] for first, second in made)


@pytest.mark.parametrize("seed", range(4))
def test_a_finished_head_answers_as_it_did_in_training(seed):
    torch.manual_seed(seed)
    hidden = 30 * torch.randn(16) + torch.rand(16) * 5 * torch.randn(3, 7, 16)
    mask = torch.arange(7) < torch.tensor([[7], [1], [random.Random(seed).randint(2, 6)]])
    head = LearningHead(16, 3, inner=8, matching=seed % 2 == 0)
    head.standardise(hidden[mask], scale=2.5, shift=-1)
    torch.testing.assert_close(head.finished()(hidden, mask), head(hidden, mask), atol=1e-3, rtol=0)
