"""Keeps a language model's gate only where it saves more than its round trip costs."""

from __future__ import annotations

import numpy as np

from depthc.evaluation.language.corpus import joined
from depthc.fitting.language.reading import Reading
from depthc.passes.pipeline import apply_policy
from depthc.policies.policy import Policy
from depthc.policies.rules import Chain, Skip
from depthc.runtime.staged.costs import Costs

_NEARLY_ALWAYS = 0.95


def paying_gates(policy: Policy, sample: Reading, costs: Costs, batch_size: int) -> Policy:
    """From the routes of rows that are not the holdout's. Each gate goes one of three ways:

    1. It is nearly always shut, so its block is dropped, which needs no decision.
    2. It stays if it pays. A step of decoding saves a block only when all of its rows skip it.
    3. Otherwise its block always runs.
    """
    subject = sample.subject
    skips = sorted((r for r in policy.rules if isinstance(r, Skip)), key=lambda rule: rule.blocks)
    scored = sample.interpreted(apply_policy(subject.captured, policy), "Pricing the gates")
    shut = 1 - np.mean(joined(scored, "route"), axis=0)
    step = subject.dense_plan[1]
    saved = shut**batch_size * (1 - step.keys_cost / step.cost.fixed)
    dropped = {
        skip.blocks[0] for skip, share in zip(skips, shut, strict=True) if share >= _NEARLY_ALWAYS
    }
    paying = [s for s, gain in zip(skips, saved, strict=True) if gain > costs.decision_in_blocks]
    chain = [Chain(b for b in range(subject.block_count) if b not in dropped)] if dropped else []
    others = [rule for rule in policy.rules if not isinstance(rule, Skip)]
    return Policy(*others, *chain, *(skip for skip in paying if skip.blocks[0] not in dropped))
