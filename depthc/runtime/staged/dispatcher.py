"""A staged artifact behind the interface of an engine."""

from __future__ import annotations

import threading
from typing import Any, Mapping, Sequence

import numpy as np

from depthc.errors import BackendError, InputError
from depthc.runtime.engine import Engine
from depthc.runtime.signature import ROUTE_OUTPUT, Signature
from depthc.runtime.staged import schedule as names
from depthc.runtime.staged.call import Call, rounded
from depthc.runtime.staged.grid import GridCall
from depthc.runtime.staged.schedule import Schedule, Stages
from depthc.runtime.staged.tokens import TokenCall, new_cache

LOWERINGS = ("staged", "single")

_LENGTH_STEP = 8

Arrays = Mapping[str, np.ndarray]


class Dispatcher:
    """With the lowering "single", a call of one row or token takes the graph with If and Loop."""

    def __init__(
        self, stages: Stages, schedule: Schedule, signature: Signature, lowering: str = "staged"
    ) -> None:
        if lowering not in LOWERINGS:
            raise BackendError(f"No lowering {lowering!r}; expected {' or '.join(LOWERINGS)}.")
        self.stages, self.schedule, self.signature = stages, schedule, signature
        self.single = schedule.single if lowering == "single" else None
        self.most_rows = schedule.sizes["batch"][-1]
        self.calls = self.round_trips = 0  # So far. A round trip is a wait for a decision.
        self._staged = [n for n in range(len(schedule.stages)) if n != schedule.single]
        self._lock = threading.Lock()  # An engine's buffers serve one call at a time.

    def lowered(self, lowering: str) -> Dispatcher:
        """The same engines, under some lowering."""
        other = Dispatcher(self.stages, self.schedule, self.signature, lowering)
        other._lock = self._lock
        return other

    def run(self, feed: Arrays) -> dict[str, np.ndarray]:
        first = feed[self.signature.inputs[0].name]
        return self.with_cache(len(first), first.shape[1] if first.ndim > 1 else 0).run(feed)

    def with_cache(self, rows: int, capacity: int) -> Engine:
        """A batch past the range is run in parts, as rows do not affect each other."""
        sizes = [min(self.most_rows, rows - start) for start in range(0, rows, self.most_rows)]
        if self.schedule.slots is None:
            return _InParts(self, [None] * len(sizes))
        if capacity > 1 + (most := self.schedule.sizes["length"][-1]):
            raise InputError(
                f"The call needs {capacity:,} columns, and the artifact was compiled for {most:,}. "
                "Compile it with a larger max_length."
            )
        with self._lock:
            return _InParts(
                self, [new_cache(self.stages, self.schedule, n, capacity) for n in sizes]
            )

    def run_part(self, feed: Arrays, cache: Sequence[Any] | None) -> dict[str, np.ndarray]:
        signature, padded = self.signature, feed if cache is not None else self._lengthened(feed)
        inputs = {names.INPUT.format(n): padded[s.name] for n, s in enumerate(signature.inputs)}
        call: Call
        if self.schedule.routes_tokens:
            call = GridCall(self.stages, self.schedule, inputs, signature.real(padded))
        elif cache is None:
            call = Call(self.stages, self.schedule, inputs, len(inputs[names.INPUT.format(0)]))
        else:
            call = TokenCall(self.stages, self.schedule, feed, cache)
        self._check_ids(call.values)
        self._finish(call)
        outputs = dict(zip(signature.outputs, call.answers))
        if call.route:
            grid = feed["input_ids"].shape if cache is not None else call.grid
            outputs[ROUTE_OUTPUT] = np.stack(call.route, axis=1).reshape(*grid, -1)
        by_token = signature.per_token_outputs + [ROUTE_OUTPUT] * self.schedule.routes_tokens
        for name in by_token if padded is not feed else ():
            outputs[name] = outputs[name][:, : signature.lengths(feed)[1]]
        return outputs

    def _check_ids(self, values: Arrays) -> None:
        """A GPU would read past its table, or end the process's use of it."""
        for name, count in self.schedule.tables.items():
            if not 0 <= values[name].min() <= values[name].max() < count:
                raise InputError(
                    f"An input has ids from {values[name].min()} to {values[name].max()}, and the "
                    f"model's are 0 to {count - 1}. Check that they come from its own tokenizer."
                )

    def _finish(self, call: Call) -> None:
        with self._lock:
            if self.single is not None and self._is_lone(call):
                self.stages.prepare([self.single])
                call.one_row(self.single)
            else:
                self.stages.prepare(self._staged)
                call.finish()
            self.calls, self.round_trips = self.calls + 1, self.round_trips + call.round_trips

    def _is_lone(self, call: Call) -> bool:
        """One row or token. The single graph follows a prompt's route, and cannot choose it."""
        wants_route = names.GIVEN_ROUTE in self.schedule.stages[self.single or 0].inputs
        has_all = not wants_route or call.values[names.GIVEN_ROUTE] is not None
        return call.count == len(call.active) == 1 and has_all

    def _lengthened(self, feed: Arrays) -> Arrays:
        """Padded to one of a few lengths, where the engine gains by it and the model ignores it."""
        padding, length = self.signature.padding, self.signature.lengths(feed)[1]
        if not (self.stages.rounds_sizes and length and padding and padding.ignored):
            return feed
        wanted = _LENGTH_STEP * rounded(-(-length // _LENGTH_STEP))
        if not (more := min(wanted, self.signature.max_length or wanted) - length):
            return feed
        specs, padded = {spec.name: spec for spec in self.signature.inputs}, {}
        for name, spec in specs.items():
            grows = (axis.name == specs[padding.input].axes[0].name for axis in spec.axes)
            widths = [(0, 0), *((0, more * axis) for axis in grows)]
            padded[name] = np.pad(
                feed[name], widths, constant_values=padding.value * (name == padding.input)
            )
        return padded


class _InParts:
    def __init__(self, dispatcher: Dispatcher, caches: Sequence[Any]) -> None:
        self.dispatcher, self.caches = dispatcher, caches

    def run(self, feed: Arrays) -> dict[str, np.ndarray]:
        if len(self.caches) == 1:
            return self.dispatcher.run_part(feed, self.caches[0])
        size, parts = self.dispatcher.most_rows, []
        for number, cache in enumerate(self.caches):
            rows = slice(number * size, (number + 1) * size)
            own = {name: array[rows] if array.ndim else array for name, array in feed.items()}
            parts.append(self.dispatcher.run_part(own, cache))
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
