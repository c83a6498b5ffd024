"""The settings of a training run."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass, fields
from typing import Any

from depthc.errors import TrainingError
from depthc.policies.gates import POOLINGS

BACKBONE_RATES = {"full": 2e-5, "lora": 2e-4, "frozen": 0.0}

DEFAULT_FLOPS = 0.6


@dataclass(frozen=True)
class Recipe:
    """docs/training.md describes each setting. None stands for the method's own choice."""

    method: str = "gates"
    flops: float | None = None
    penalty: float | None = None
    backbone: str | None = None
    epochs: float = 3
    batch_size: int = 32
    learning_rate: float | None = None
    gate_learning_rate: float | None = None
    warmup: float = 0.1
    pooling: str = "mean"
    gate_width: int = 64
    soft_gates: bool = False
    seed: int = 0
    window: int | None = None

    @classmethod
    def of(cls, settings: dict[str, Any]) -> Recipe:
        names = [field.name for field in fields(cls)]
        for name in sorted(settings.keys() - set(names)):
            raise TrainingError(f"train has no setting {name!r}; expected one of {names}.")
        return cls(**settings)

    def __post_init__(self) -> None:
        if self.flops is not None and self.penalty is not None:
            raise TrainingError("Give a share of the FLOPs or a penalty, not both.")
        self._check("flops", 0.01, 0.99, optional=True)
        for name in ("penalty", "learning_rate", "gate_learning_rate"):
            self._check(name, 0, math.inf, optional=True)
        self._check("epochs", 0, 1000)
        self._check("warmup", 0, 0.9)
        self._check("batch_size", 1, 2**20, kind=numbers.Integral)
        self._check("gate_width", 1, 2**14, kind=numbers.Integral)
        self._check("seed", 0, 2**32, kind=numbers.Integral)
        self._check("window", 8, 2**20, kind=numbers.Integral, optional=True)
        check_choice("backbone", self.backbone or "full", list(BACKBONE_RATES))
        check_choice("pooling", self.pooling, list(POOLINGS))

    @property
    def share(self) -> float:
        return self.flops or DEFAULT_FLOPS

    def _check(
        self, name: str, low: float, high: float, kind: Any = numbers.Real, optional: bool = False
    ) -> None:
        found = getattr(self, name)
        if not (found is None and optional) and not (
            isinstance(found, kind) and low <= found <= high
        ):
            noun = "a whole number" if kind is numbers.Integral else "a number"
            limit = f" to {high:,}" if math.isfinite(high) else ""
            raise TrainingError(f"{name} must be {noun} from {low}{limit}; found {found!r}.")


def check_choice(name: str, found: Any, choices: list[str]) -> None:
    if found not in choices:
        raise TrainingError(f"No {name} {found!r}; expected one of {', '.join(choices)}.")
