import numpy as np
import pytest
from scipy import stats

from depthc.evaluation.promise import Promise, Reference
from depthc.runtime.tasks import Classifier

BINARY = Classifier(["common", "rare"], multi_label=False)
AGREEMENT, DROP = Promise(0.98, None, 0.95), Promise(None, 0.02, 0.95)


def one_hot(classes):
    return np.eye(2, dtype=bool)[classes]


def case(rows, changes):
    original = one_hot(np.arange(rows) % 2)
    answers = np.concatenate([~original[:changes], original[changes:]])
    return Reference(BINARY, original, original), answers


def test_the_rows_needed_are_the_fewest_that_can_pass():
    assert AGREEMENT.rows_needed == 149
    assert AGREEMENT.failure(*case(149, 0)) is None
    assert "could be" in AGREEMENT.failure(*case(148, 0))


@pytest.mark.parametrize("changes", range(8))
def test_the_agreement_test_is_the_exact_binomial_one(changes):
    passes = stats.binomtest(changes, 500, 0.02, "less").pvalue <= 0.05
    assert (AGREEMENT.failure(*case(500, changes)) is None) == passes


@pytest.mark.parametrize("changes", [0, 5])
def test_the_bootstrap_matches_the_exact_bound_when_changes_only_lose(changes):
    exact = AGREEMENT.worst_loss(*case(300, changes))
    assert DROP.worst_loss(*case(300, changes)) == pytest.approx(exact, rel=0.03)


def test_a_rare_class_cannot_vanish_behind_high_agreement():
    reference = Reference(BINARY, one_hot([1] * 10 + [0] * 1990))
    assert AGREEMENT.failure(reference, one_hot([0] * 2000)) == (
        "the class 'rare' lost 10 of its 10 rows"
    )


def test_verdicts_on_new_data():
    for promise in (AGREEMENT, DROP):
        verdicts = [promise.verdict(*case(1000, changes)) for changes in (20, 24, 40)]
        assert verdicts == ["held", "unclear", "broken"]


def test_multi_label_quality_is_micro_f1_and_whole_set_agreement():
    truth = np.array([[1, 1], [0, 1]], bool)
    reference = Reference(Classifier(["a", "b"], multi_label=True), truth, truth)
    found = reference.measure(np.array([[1, 0], [0, 1]], bool))
    assert (found["metric"], found["score"], found["agreement"]) == ("micro_f1", 0.8, 0.5)
