"""Budget's promise, by simulation: the real selection, on holdouts whose true risks we know."""

import numpy as np
import pytest
from scipy import stats

from depthc.evaluation.promise import Promise, Reference
from depthc.fitting.selection import Candidate, in_known_order, passing_prefix, safest_first
from depthc.fitting.thresholds import Rung
from depthc.policies.curve import Family
from depthc.runtime.tasks import Classifier

BINARY = Classifier(["no", "yes"], multi_label=False)
ROWS = 500

# Each candidate's true share of changed answers. Many lie just past the 2% allowed, and they fail
# on different rows, which is the hardest case for a search over candidates.
TRUE_RISKS = [0.0, 0.002, 0.005, 0.01, *np.linspace(0.0201, 0.022, 20)]


def chosen_risks(promise, trials, choose):
    rng = np.random.default_rng(0)
    risks = []
    for _ in range(trials):
        original = np.eye(2, dtype=bool)[rng.integers(2, size=ROWS)]
        answers = {risk: original ^ (rng.random((ROWS, 1)) < risk) for risk in TRUE_RISKS}
        risks.append(choose(answers, promise, Reference(BINARY, original, truth=original)))
    return np.array(risks)


def budgets_choice(answers, promise, reference):
    return passing_prefix(answers, lambda key: promise.failure(reference, answers[key]))[0][-1]


def boldest_that_passes(answers, promise, reference):
    return max(risk for risk in answers if not promise.failure(reference, answers[risk]))


def fails_too_often(risks, promise):
    broken = int((risks > promise.allowance).sum())
    return stats.binomtest(broken, len(risks), 1 - promise.confidence, "greater").pvalue < 0.01


@pytest.mark.parametrize(
    ("promise", "trials"),
    [
        (Promise(0.98, None, 0.95), 1500),
        (Promise(0.98, None, 0.5), 500),
        (Promise(None, 0.02, 0.9), 300),
    ],
    ids=str,
)
def test_the_promise_fails_no_more_often_than_its_confidence_allows(promise, trials):
    risks = chosen_risks(promise, trials, budgets_choice)
    assert not fails_too_often(risks, promise)
    assert np.median(risks) >= 0.005  # Nor is it kept by never taking a risk.


def test_the_simulation_catches_a_selection_that_ignores_the_order():
    promise = Promise(0.98, None, 0.95)
    assert fails_too_often(chosen_risks(promise, 100, boldest_that_passes), promise)


def test_noise_does_not_push_a_safer_setting_off_the_curve():
    def rung(thresholds, risk, work):
        return Candidate("settle", Family([], []), Rung(np.array(thresholds), 0, risk, work))

    safer, crossing = rung([np.inf, 6], 0.06, 0.6), rung([3, 7], 0.07, 0.5)
    ladder = [safer, crossing, rung([6, 3], 0.05, 0.4)]
    assert [c.rung.work for c in safest_first(ladder)] == [0.4]
    assert [c.rung.work for c in safest_first(in_known_order(ladder))] == [0.6, 0.4]
