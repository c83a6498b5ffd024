"""A policy: a set of rules, and the model that they were made for."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from depthc.errors import PolicyError
from depthc.policies.curve import Curve
from depthc.policies.file import read_policy, write_policy
from depthc.policies.rules import AnyPath, Chain, Retry, Rule, Weights


class Policy:
    """At most one Chain (by default, every block once), and gated rules placed on that chain."""

    def __init__(
        self, *rules: Rule, fingerprint: str | None = None, curve: Curve | None = None
    ) -> None:
        for rule in rules:
            if not isinstance(rule, Rule):
                raise PolicyError(
                    f"Found {type(rule).__name__} where a policy was expected: a Chain, "
                    "AnyPath, Parallel, Skip, Loop, Route, Exit, Merge, Retry or Weights, a "
                    "Policy of those, or a Budget."
                )
        if sum(isinstance(rule, Chain) for rule in rules) > 1:
            raise PolicyError("A policy takes one Chain; join them into one.")
        if sum(isinstance(rule, Retry) for rule in rules) > 1:
            raise PolicyError("A policy takes one Retry: the second pass has every block already.")
        placed = [rule for rule in rules if not isinstance(rule, Weights)]
        if len(placed) > 1 and any(isinstance(rule, AnyPath) for rule in placed):
            raise PolicyError("With AnyPath the caller chooses the blocks; no other rule may.")
        self.rules = list(rules)
        self.fingerprint = fingerprint  # Of the model's weights. None suits any model.
        self.curve = curve  # The other operating points of the fit that gave this policy.

    def __repr__(self) -> str:
        return f"Policy({', '.join(map(repr, self.rules))})"

    def at(self, point: int) -> Policy:
        """Another point of the curve that this policy was fitted on. The report lists them."""
        if self.curve is None:
            raise PolicyError("The policy has no curve: only fitted exits give one.")
        points = self.curve.points
        if not isinstance(point, int) or not 0 <= point < len(points):
            raise PolicyError(f"The curve has the points 0 to {len(points) - 1}; found {point!r}.")
        return Policy(*points[point].rules, fingerprint=self.fingerprint, curve=self.curve)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file."""
        write_policy(Path(path), self.rules, self.fingerprint, self.curve)

    @classmethod
    def load(cls, path: str | os.PathLike[str], modules: Sequence[nn.Module] = ()) -> Policy:
        """Read a policy file, or an artifact's policy. No code is run from it.

        `modules` holds one instance for each module of the user's own that the policy has, in
        the order of its rules. Copies of them receive the stored weights.
        """
        rules, fingerprint, curve = read_policy(Path(path), modules)
        return cls(*rules, fingerprint=fingerprint, curve=curve)

    @classmethod
    def of(cls, given: Any) -> Policy:
        """The policy meant by a rule, a list of rules or blocks, a chain's text or a file."""
        if isinstance(given, Policy):
            return given
        if given is None:
            return cls()
        if isinstance(given, os.PathLike) or (isinstance(given, str) and _is_path(given)):
            return cls.load(given)
        if isinstance(given, list | tuple) and any(isinstance(item, Rule) for item in given):
            return cls(*given)
        return cls(Chain(given) if isinstance(given, str | list | tuple | range) else given)


def _is_path(text: str) -> bool:
    is_chain = set(text) <= set("0123456789-,()xX ")
    return not is_chain and (os.path.exists(text) or "/" in text or text.endswith(".safetensors"))
