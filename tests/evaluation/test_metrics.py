import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from depthc.evaluation.promise import Promise, Reference
from depthc.evaluation.scoring.metrics import METRICS
from depthc.runtime.tasks import Classifier, Regressor


@pytest.mark.parametrize(
    ("name", "classes", "oracle"),
    [
        ("accuracy", 3, metrics.accuracy_score),
        ("f1", 2, metrics.f1_score),
        ("matthews", 2, metrics.matthews_corrcoef),
        ("matthews", 4, metrics.matthews_corrcoef),
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_class_metrics_equal_scikit_learns(name, classes, oracle, seed):
    rng = np.random.default_rng(seed)
    truth = rng.integers(classes, size=200)
    answers = np.where(rng.random(200) < 0.3 * seed, truth, 1)
    one_hot = np.eye(classes, dtype=bool)
    assert METRICS[name](one_hot[answers], one_hot[truth]) == pytest.approx(oracle(truth, answers))


@pytest.mark.parametrize("name", ["pearson", "spearman"])
def test_correlations_equal_scipys(name):
    rng = np.random.default_rng(0)
    truth = rng.integers(6, size=(200, 1)).astype(np.float32)  # With ties, as ratings have.
    answers = np.exp(truth / 3 + rng.normal(size=(200, 1))).astype(np.float32)
    expected = getattr(stats, f"{name}r")(answers[:, 0], truth[:, 0]).statistic
    assert METRICS[name](answers, truth) == pytest.approx(expected, abs=1e-6)


def test_a_regressions_promises():
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(2000, 1))
    original = truth + 0.3 * rng.normal(size=truth.shape)
    reference = Reference(Regressor(), original, truth)
    near, far = (original + size * rng.normal(size=truth.shape) for size in (0.03, 0.3))
    for promise in (Promise(0.98, None, 0.95), Promise(None, 0.01, 0.95)):
        assert promise.failure(reference, near) is None
        assert "the loss could be" in promise.failure(reference, far)


def test_a_drop_is_in_the_chosen_metric():
    one_hot = np.eye(2, dtype=bool)
    truth, answers = one_hot[[1] * 100 + [0] * 1900], one_hot[[1] * 97 + [0] * 1903]
    task, promise = Classifier(["no", "yes"], False), Promise(None, 0.01, 0.5)
    assert promise.failure(Reference(task, truth, truth), answers) is None
    assert "the loss could be" in promise.failure(Reference(task, truth, truth, "f1"), answers)
