"""The settings of a search, and each paper's defaults for them."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields, replace
from typing import Any

from depthc.errors import SearchError
from depthc.settings import Checks
from depthc.spans import MAX_CHAIN_LENGTH

SPACES = ("joint", "skip", "repeat")
SCOPES = ("input", "dataset")
REWARDS = ("answer-key", "agreement", "confidence", "self-consistency")

DEFAULT_METHOD = "chain-of-layers"
METHODS: dict[str, dict[str, Any]] = {
    DEFAULT_METHOD: {},
    "dr-llm": {"simulations": 50, "exploration": 1.8, "length_weight": 3.0, "routers": True},
}

_MOST_SIMULATIONS = 100_000


@dataclass(frozen=True)
class Settings:
    """docs/search.md describes each."""

    method: str = DEFAULT_METHOD
    space: str = "joint"
    scope: str = "input"
    reward: str | None = None
    simulations: int = 200
    exploration: float = math.sqrt(2)
    length_weight: float = 5.0
    length_penalty: float = 0.0
    random_child: float = 0.1
    max_length: int | None = None
    seed: int = 0
    controls: bool = True
    routers: bool = False
    memory_mb: float = 2000

    @classmethod
    def of(cls, given: dict[str, Any]) -> Settings:
        checks = Checks(given, SearchError)
        checks.known("search", [field.name for field in fields(cls)])
        checks.choice("method", list(METHODS), optional=True)
        return cls(**METHODS[given.get("method", DEFAULT_METHOD)] | given)

    def __post_init__(self) -> None:
        checks = Checks(vars(self), SearchError)
        checks.choice("space", SPACES)
        checks.choice("scope", SCOPES)
        checks.choice("reward", REWARDS, optional=True)
        checks.number("simulations", 1, _MOST_SIMULATIONS, whole=True)
        checks.number("max_length", 1, MAX_CHAIN_LENGTH, whole=True, optional=True)
        checks.number("seed", 0, 2**32, whole=True)
        checks.number("random_child", 0, 1)
        for name in ("exploration", "length_weight", "length_penalty", "memory_mb"):
            checks.number(name, 0)
        if self.routers and self.scope != "input":
            raise SearchError("Routers learn from a path for each input, so they need that scope.")

    def settled(self, block_count: int, has_keys: bool) -> Settings:
        """With the defaults that depend on the model and the data."""
        reward = self.reward or ("answer-key" if has_keys else "agreement")
        if reward == "answer-key" and not has_keys:
            raise SearchError(f"The data has no answer key. The other rewards are {REWARDS[1:]}.")
        longest = self.max_length or min(2 * block_count, MAX_CHAIN_LENGTH)
        if longest < block_count:
            raise SearchError(
                f"max_length is {longest}, and the search starts from all {block_count} blocks."
            )
        return replace(self, reward=reward, max_length=longest)

    @property
    def decisive(self) -> dict[str, Any]:
        """Those that finished work depends on."""
        return {k: v for k, v in vars(self).items() if k not in ("routers", "memory_mb")}
