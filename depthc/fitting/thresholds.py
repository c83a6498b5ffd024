"""A threshold for each exit, at every price of a changed answer.

At a given price, the best thresholds minimise work + price * changed answers. Sweeping the price
gives a ladder of operating points, from the safest to the boldest.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

# In dense runs of an average row, for one changed answer.
PRICES = np.geomspace(3000, 0.5, 120)

_SWEEPS = 2


@dataclass(frozen=True)
class ExitEvidence:
    """How each exit does on rows that did not fit its head."""

    margins: np.ndarray  # [exits, rows]: the gate's score.
    risks: np.ndarray  # [exits, rows]: the chance, given that score, that the answer changes.
    last_risks: np.ndarray | float = 0  # The same for the model's own head, which tuning changes.

    @property
    def all_risks(self) -> np.ndarray:
        return np.vstack([self.risks, np.broadcast_to(self.last_risks, self.risks.shape[1])])


@dataclass(frozen=True)
class Rung:
    thresholds: np.ndarray  # [exits]; inf for an exit that is left out.
    price: float
    risk: float  # The expected share of changed answers.
    work: float  # The expected share of the dense model's.


def exit_taken(margins: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """The first exit that each row takes; the number of exits for a row that takes none."""
    leaves = margins > thresholds.astype(np.float32)[:, None]
    return np.vstack([leaves, np.ones(margins.shape[1], bool)]).argmax(axis=0)


def ladder(evidence: ExitEvidence, block_work: np.ndarray, gate_work: float) -> list[Rung]:
    """`block_work`, [exits + 1, rows], is the work just before each exit and the last head.

    It is scaled so that the dense model's mean total is 1.
    """
    work = block_work.cumsum(axis=0)  # By the exit taken; the last is the model's own head.
    risks = evidence.all_risks
    rows = np.arange(work.shape[1])
    most_sure_first = np.argsort(-evidence.margins, axis=1, kind="stable")
    thresholds = np.full(len(evidence.margins), np.inf)
    points = []
    for price in PRICES:
        thresholds = thresholds.copy()
        for _ in range(_SWEEPS):
            _sweep(thresholds, evidence.margins, most_sure_first, work + price * risks, gate_work)
        taken = exit_taken(evidence.margins, thresholds)
        gates_met = np.append(np.isfinite(thresholds), False).cumsum()[taken]
        total = work[taken, rows].mean() + gate_work * gates_met.mean()
        points.append(Rung(thresholds, price, risks[taken, rows].mean(), total))
    return points


def static_rungs(evidence: ExitEvidence, block_work: np.ndarray) -> list[Rung]:
    """Every row takes one exit. That compiles to a shorter plain model, with no gate to pay for."""
    work, places = block_work.cumsum(axis=0).mean(axis=1), np.arange(len(evidence.risks))
    return [
        Rung(np.where(places == place, -np.inf, np.inf), 0, risks.mean(), work[place])
        for place, risks in enumerate(evidence.risks)
    ]


def _sweep(
    thresholds: np.ndarray,
    margins: np.ndarray,
    most_sure_first: np.ndarray,
    loss: np.ndarray,
    gate_work: float,
) -> None:
    """Set each threshold, last to first, to its best value with the others held."""
    taken = exit_taken(margins, thresholds)
    loss_if_staying = loss[-1]
    for index in reversed(range(len(thresholds))):
        order = most_sure_first[index]
        arriving = order[taken[order] >= index]
        gains = np.cumsum((loss_if_staying - loss[index])[arriving])
        if not len(gains) or gains.max() <= gate_work * len(arriving):
            thresholds[index] = np.inf
            continue
        thresholds[index] = margins[index, arriving[gains.argmax()]] - 1e-6
        leaves = margins[index] > thresholds[index]
        loss_if_staying = np.where(leaves, loss[index], loss_if_staying) + gate_work
