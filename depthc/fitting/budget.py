"""The user's statement of what quality a faster model must keep."""

from __future__ import annotations

import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from depthc.errors import DataError, PolicyError
from depthc.evaluation.data import Columns, read_examples
from depthc.evaluation.promise import Promise
from depthc.evaluation.scoring.labels import has_labels
from depthc.policies.policy import Policy
from depthc.runtime.staged.costs import Costs
from depthc.training.checkpoint import Checkpoints


class Budget:
    """Fit gates on `data`, and take the fastest setting that passes a test on `holdout`.

    Args:
        data: A file, a folder of images, a hub name, a DataFrame, a Dataset, or a list.
        holdout: The same; by default, a part of `data`. The promise covers inputs like these.
        min_agreement: The share of answers that must equal the original's. Needs no labels.
        max_drop: In its place, the most that the metric may fall: 0.01 is one point. Needs
            labels on the holdout.
        confidence: The chance that a promise which passes the test is true is at least this.
        metric: What `max_drop` is a fall in; by default the task's usual one.
        tune: Train for longer, on all of the data, and a copy of the blocks too. Labels help.
        curve: An earlier fit's artifact or policy. Nothing is fitted: its points are tested.
        checkpoints: Where tuning saves its state.
        batch_size: The batch size at which the result must be faster than the dense model.
        costs: For a GPU, the JSON of a benchmark on it. Only gates that pay there are kept.
        text_columns, label_column: For data whose columns are unclear.
        label_map: From the data's labels to the model's classes, where their names differ.
    """

    def __init__(
        self,
        data: Any,
        *,
        holdout: Any = None,
        min_agreement: float = 0.98,
        max_drop: float | None = None,
        confidence: float = 0.95,
        metric: str | None = None,
        tune: bool = False,
        curve: Any = None,
        checkpoints: Checkpoints | None = None,
        batch_size: int = 1,
        costs: str | os.PathLike[str] | None = None,
        text_columns: str | Sequence[str] = (),
        label_column: str | None = None,
        label_map: Mapping[Any, Any] | None = None,
    ) -> None:
        if tune and curve is not None:
            raise PolicyError("A curve is fitted already. Give it or tune, not both.")
        if metric is not None and max_drop is None:
            raise PolicyError("A metric says what max_drop is a fall in; give max_drop too.")
        self.tune = tune
        self.checkpoints = checkpoints or Checkpoints()
        if self.checkpoints.resume is not None:
            raise PolicyError("Tuning finds its own checkpoints; resume= is for depthc.train.")
        self.earlier = Policy() if curve is None else Policy.of(curve).at(0)
        self.curve = self.earlier.curve
        if not isinstance(batch_size, int) or batch_size < 1:
            raise PolicyError(f"batch_size must be 1 or more; found {batch_size!r}.")
        self.batch_size = batch_size
        self.costs = None if costs is None else Costs.read(costs, batch_size)
        self.promise = replace(_promise(min_agreement, max_drop, confidence), metric=metric)
        columns = Columns(text_columns, label_column, label_map)
        self.data = read_examples(data, columns)
        self.holdout = None if holdout is None else read_examples(holdout, columns, "holdout")

    def check_labels(self) -> None:
        """Not for a language model, whose text is its own labels."""
        if self.promise.max_drop is not None and not has_labels(self.holdout or self.data):
            raise DataError(
                "max_drop needs labels, and the holdout has none. Add a 'label' column, or use "
                "min_agreement, which needs no labels."
            )


def _promise(min_agreement: float, max_drop: float | None, confidence: float) -> Promise:
    confidence = _share("confidence", confidence, 0.95)
    if confidence < 0.5:
        raise PolicyError(f"confidence must be at least 0.5; found {confidence}.")
    if max_drop is None:
        return Promise(_share("min_agreement", min_agreement, 0.98), None, confidence)
    return Promise(None, _share("max_drop", max_drop, 0.01), confidence)


def _share(name: str, number: Any, usual: float) -> float:
    if not isinstance(number, numbers.Real) or not 0 < float(number) < 1:
        raise PolicyError(
            f"{name} must lie strictly between 0 and 1, as {usual} does; found {number!r}. "
            "No finite test can prove that nothing ever changes."
        )
    return float(number)
