"""What the report shows of the holdout: where the depth went, and which answers changed."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import numpy as np

from depthc.evaluation.promise import Reference
from depthc.evaluation.running import sample_rows
from depthc.fitting.depths import depth_maps
from depthc.fitting.outcome import Outcome
from depthc.fitting.split import Item
from depthc.fitting.subject import Subject
from depthc.runtime.rows import flatten
from depthc.runtime.tasks import Classifier, Words

_GROUPS = 4
_MOST_SHOWN, _MOST_CHARACTERS = 20, 200
_MAPS = 4


def holdout_evidence(
    subject: Subject, outcome: Outcome, holdout: Sequence[Item], reference: Reference, readings: Any
) -> dict[str, Any]:
    """`readings` are the original's."""
    parts = flatten(row for _, row in holdout)
    return {
        "usage": _usage(subject, outcome, parts, readings),
        "changes": _changes(outcome, holdout, reference),
        "depth_maps": depth_maps(subject, outcome.build.program, sample_rows(parts, _MAPS)),
    }


def _usage(subject: Subject, outcome: Outcome, parts: Any, readings: Any) -> dict[str, Any]:
    """An input is hard if the original is unsure of it. Where it has no score, if it is long."""
    if isinstance(task := subject.task, Classifier):
        scores = task.scores(np.asarray(readings))
        sure = np.maximum(scores, 1 - scores).min(1) if task.multi_label else scores.max(1)
        measure, values, order = "the original's confidence", sure, np.argsort(-sure)
    else:
        values = np.array([row.length for row in parts])
        measure, order = "tokens", np.argsort(values, kind="stable")
    visits = np.array(
        [np.bincount(np.array(p, int), minlength=subject.block_count) for p in outcome.paths]
    )
    groups = [
        {
            "from": float(values[group[0]]),
            "to": float(values[group[-1]]),
            "rows": len(group),
            "visits": visits[group].mean(0).tolist(),
            "flops_share": float(outcome.flops_shares[group].mean()),
        }
        for group in np.array_split(order, min(_GROUPS, len(order)))
    ]
    return {"measure": measure, "groups": groups}


def _changes(outcome: Outcome, holdout: Sequence[Item], reference: Reference) -> dict[str, Any]:
    changed, shown = np.flatnonzero(reference.changed(outcome.answers)), reference.scoring.shown
    rows = [
        {
            "place": PurePath(holdout[n][0].place).name,  # The folder is nobody else's business.
            "input": _shortened(holdout[n][0].input),
            "original": shown(reference.original[n]),
            "compiled": shown(outcome.answers[n]),
        }
        for n in sample_rows(changed.tolist(), _MOST_SHOWN)
    ]
    return {"count": len(changed), "rows": rows}


def _shortened(given: Any) -> str:
    if isinstance(given, list | tuple):
        given = (" " if isinstance(given, Words) else " | ").join(map(_shortened, given))
    text = given.name if isinstance(given, PurePath) else given
    if not isinstance(text, str):
        return "an image"
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}..."
