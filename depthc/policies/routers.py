"""The router that a search trains."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

from depthc.policies.gates import BuiltIn


class WindowRouter(BuiltIn):
    """Scores 0, 1 and 2 turns from the mean of each window of a row, and averages the scores.

    A row shorter than `windows` has one for each token. `normed` is as for a SemanticGate.
    """

    def __init__(
        self, width: int, windows: int = 8, inner: int = 128, normed: bool = False
    ) -> None:
        super().__init__(width=width, windows=windows, inner=inner, normed=normed)
        self.narrow = nn.Linear(width, inner)
        self.score = nn.Linear(inner, 3)

    def forward(self, hidden: Tensor, mask: Tensor) -> Tensor:
        return self.decide(*self.windows(hidden, mask))

    def windows(self, hidden: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """[rows, windows, width], and [rows, windows, 1] with 1 for those that hold a token."""
        real, count = mask.float().unsqueeze(1), self.settings["windows"]
        length = real.sum(2, keepdim=True)
        # Whole numbers throughout, so that no backend rounds a token into another window.
        scaled = (real.cumsum(2) - 1) * length.clamp(max=count)
        starts = torch.arange(count, dtype=real.dtype, device=real.device).unsqueeze(1) * length
        members = real * ((scaled >= starts) & (scaled < starts + length))
        sizes = members.sum(2, keepdim=True)
        return (members / sizes.clamp(min=1)).to(hidden.dtype) @ hidden, sizes.clamp(max=1)

    def decide(self, pooled: Tensor, present: Tensor) -> Tensor:
        if self.settings["normed"]:
            pooled = functional.rms_norm(pooled, pooled.shape[-1:], eps=1e-6)
        scores = self.score(functional.gelu(self.narrow(pooled)))
        return (scores * present).sum(1) / present.sum(1).clamp(min=1)
