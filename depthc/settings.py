"""Checks of the settings that a user gives by name."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from depthc.errors import DepthcError


@dataclass(frozen=True)
class Checks:
    given: Mapping[str, Any]
    error: type[DepthcError]

    def known(self, command: str, names: Sequence[str]) -> None:
        for name in sorted(self.given.keys() - set(names)):
            raise self.error(f"{command} has no setting {name!r}; expected one of {names}.")

    def choice(self, name: str, choices: Sequence[str], *, optional: bool = False) -> None:
        found = self.given.get(name)
        if found not in choices and not (found is None and optional):
            raise self.error(f"No {name} {found!r}; expected one of {', '.join(choices)}.")

    def number(
        self,
        name: str,
        low: float,
        high: float = math.inf,
        *,
        whole: bool = False,
        optional: bool = False,
    ) -> None:
        found: Any = self.given.get(name)
        fits = isinstance(found, numbers.Integral if whole else numbers.Real)
        if not (fits and low <= found <= high) and not (found is None and optional):
            noun = "a whole number" if whole else "a number"
            limit = f" to {high:,}" if math.isfinite(high) else ""
            raise self.error(f"{name} must be {noun} from {low}{limit}; found {found!r}.")
