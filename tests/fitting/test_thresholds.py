import itertools

import numpy as np

from depthc.fitting.thresholds import ExitEvidence, exit_taken, ladder


def test_the_ladder_runs_from_safe_to_bold_and_is_near_the_best_at_each_price():
    rng = np.random.default_rng(0)
    margins = (rng.random((2, 400)) * [[3], [6]]).astype(np.float32)
    evidence = ExitEvidence(margins, 0.5 * np.exp(-margins * 1.5))
    points = ladder(evidence, np.full((3, 400), 1 / 3), gate_work=0)
    assert np.isinf(points[0].thresholds[0])
    assert points[0].risk < 1e-3 < 0.05 < points[-1].risk
    assert points[-1].work < 0.4 < 0.9 < points[0].work

    def loss(thresholds, price):
        taken = exit_taken(margins, np.array(thresholds))
        risks = np.vstack([evidence.risks, np.zeros(400)])[taken, np.arange(400)]
        return ((taken + 1) / 3 + price * risks).mean()

    grid = list(itertools.product(np.linspace(0, 6.1, 30), repeat=2))
    for point in points[::15]:
        assert (
            point.work + point.price * point.risk <= min(loss(t, point.price) for t in grid) + 5e-3
        )
