"""Ridge regression on a few hundred rows, with an honest prediction for each of them."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

_PENALTIES = (0.1, 1.0, 10.0, 100.0, 1e4)  # On standardised features, for each row.


@dataclass(frozen=True)
class Ridge:
    weight: Tensor
    bias: Tensor
    held_out: Tensor  # For each row, the prediction of the fit that leaves it out.


def fit_ridge(features: Tensor, target: Tensor) -> Ridge:
    """The penalty is the one with the least leave-one-out error, which has a closed form."""
    centre, spread = features.mean(0), features.std(0).clamp(min=1e-3)
    left, singular, right = torch.linalg.svd((features - centre) / spread, full_matrices=False)
    projected = left.T @ (target - target.mean())

    def at(penalty: float) -> Ridge:
        inverse = singular / (singular**2 + penalty * len(target))
        fitted = left @ (projected * singular * inverse) + target.mean()
        leverage = left**2 @ (singular * inverse) + 1 / len(target)
        weight = right.T @ (projected * inverse) / spread
        held_out = (fitted - leverage * target) / (1 - leverage)
        return Ridge(weight, target.mean() - centre @ weight, held_out)

    return min(map(at, _PENALTIES), key=lambda ridge: float((ridge.held_out - target).norm()))
