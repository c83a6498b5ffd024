"""Policies with known routes, for measuring the compiler apart from any fitting."""

from __future__ import annotations

from collections.abc import Sequence

import torch

import depthc


def gates_on_every_block(width: int, runs: Sequence[bool], span: int = 1) -> depthc.Policy:
    """Each gate is computed in full, and cannot be folded, but its bias settles the decision."""
    rules = []
    for number, opened in enumerate(runs):
        gate = depthc.PooledLinear(width)
        torch.nn.init.constant_(gate.linear.bias, 1e3 if opened else -1e3)
        rules.append(depthc.Skip(range(number * span, (number + 1) * span), gate))
    return depthc.Policy(*rules)
