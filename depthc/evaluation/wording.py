"""Measured quality as sentences, for a terminal and for the report."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def quality_text(quality: Mapping[str, Any]) -> str:
    text = f"{quality['agreement']:.2%} agreement"
    if "metric" in quality:
        text += f", {quality['metric']} {quality['score']:.2%}"
        text += f" against the original's {quality['original_score']:.2%}"
    if "perplexity" in quality:
        text += f", perplexity {quality['perplexity']:.2f}"
        text += f" against {quality['original_perplexity']:.2f}"
    return text


def intervals_text(quality: Mapping[str, Any]) -> str:
    text = "At 95%, agreement is from {:.1%} to {:.1%}".format(*quality["agreement_interval"])
    if "drop_interval" in quality:
        low, high = (100 * drop for drop in quality["drop_interval"])
        text += f", and {low:.2f} to {high:.2f} points of {quality['metric']} are lost"
    return f"{text}. Two answers agree if {quality['agreement_means']}."
