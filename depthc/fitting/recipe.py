"""The settings of a training run."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

from depthc.errors import TrainingError
from depthc.policies.gates import POOLINGS
from depthc.settings import Checks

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
        Checks(settings, TrainingError).known("train", [field.name for field in fields(cls)])
        return cls(**settings)

    def __post_init__(self) -> None:
        if self.flops is not None and self.penalty is not None:
            raise TrainingError("Give a share of the FLOPs or a penalty, not both.")
        checks = Checks(vars(self), TrainingError)
        checks.number("flops", 0.01, 0.99, optional=True)
        for name in ("penalty", "learning_rate", "gate_learning_rate"):
            checks.number(name, 0, optional=True)
        checks.number("epochs", 0, 1000)
        checks.number("warmup", 0, 0.9)
        checks.number("batch_size", 1, 2**20, whole=True)
        checks.number("gate_width", 1, 2**14, whole=True)
        checks.number("seed", 0, 2**32, whole=True)
        checks.number("window", 8, 2**20, whole=True, optional=True)
        checks.choice("backbone", list(BACKBONE_RATES), optional=True)
        checks.choice("pooling", POOLINGS)

    @property
    def share(self) -> float:
        return self.flops or DEFAULT_FLOPS
