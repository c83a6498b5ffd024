"""What a compiled model takes and gives, and the check of a caller's tensors against it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping

import numpy as np

from depthc.errors import InputError

# Outputs of ours that follow the model's own.
ROUTE_OUTPUT = "depthc_route"
WATCH_OUTPUT = "depthc_watch_{}"

PATH_INPUT = "depthc_path"  # Optional, in a model that was compiled for any path.

# A language model's optional inputs, and the two ends of its cache: by slot, then "key" or "value".
KEEP_INPUT = "logits_to_keep"
PROMPT_ROUTE_INPUT = "depthc_prompt_route"
PAST_INPUT = "past_key_values.{}.{}"
PRESENT_OUTPUT = "present.{}.{}"

# In one input of one call.
MAX_TOKENS, MAX_NUMBERS = 1 << 20, 1 << 28


@dataclass(frozen=True)
class Axis:
    name: str | None  # Axes of one name have one size. None for a fixed size.
    low: int
    high: int | None


@dataclass(frozen=True)
class InputSpec:
    name: str
    dtype: str
    axes: list[Axis]  # Those after the batch.
    fill: int | None = None  # The value that the model assumes when the input is left out.


@dataclass(frozen=True)
class Padding:
    input: str
    value: int  # The entry of that input that marks padding.
    ignored: bool  # Whether padding has no effect on real tokens, so that it may be dropped.


@dataclass(frozen=True)
class Signature:
    inputs: list[InputSpec]
    positional: list[str]  # The inputs that may be given by position, in order.
    ignored: list[str]  # Inputs that the model accepts and does not read.
    outputs: list[str]
    per_token_outputs: list[str]
    returns: str  # The model's container for its outputs: "tensor", "tuple" or "mapping".
    length_input: str | None  # The input whose second axis is the number of tokens.
    padding: Padding | None = None

    def __post_init__(self) -> None:
        with_length = [None, *(spec.name for spec in self.inputs if spec.axes)]
        named = self.length_input, self.padding and self.padding.input
        if not (self.inputs and self.outputs and all(name in with_length for name in named)):
            raise ValueError("its signature names an input that it does not have")
        if not all(np.dtype(spec.dtype).kind in "biuf" for spec in self.inputs):
            raise ValueError("an input is not of numbers")

    @property
    def max_length(self) -> int | None:
        return next((s.axes[0].high for s in self.inputs if s.name == self.length_input), None)

    def prepare(self, given: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The engine's feed: every input present, of its type, and within its limits."""
        extra = {name: item for name, item in given.items() if item is not None}
        sizes: dict[str, int] = {}
        feed: dict[str, np.ndarray] = {}
        for spec in self.inputs:
            if spec.name in extra:
                feed[spec.name] = as_array(spec, extra.pop(spec.name))
                _check_shape(spec, feed[spec.name].shape, sizes)
                is_ids = len(spec.axes) == 1 and spec.dtype.startswith("int")
                if feed[spec.name].size > (most := MAX_TOKENS if is_ids else MAX_NUMBERS):
                    problem = f"one call takes {most:,} entries at most. Split the batch"
                    raise _shape_error(spec, feed[spec.name].shape, problem)
            elif spec.fill is not None and feed:
                rows, *sizes_given = next(iter(feed.values())).shape  # Of tokens, or of pixels.
                own = sizes_given[:1] if len(spec.axes) == 1 else sizes_given[-2:]
                feed[spec.name] = np.full((rows, *own), spec.fill, spec.dtype)
            else:
                raise InputError(f"The input {spec.name!r} is missing; {self._takes()}.")
        for name, item in extra.items():
            # Tokenizers add all-zero segment ids, which is what a model assumes without them.
            assumed = name == "token_type_ids" and not np.asarray(item).any()
            if name not in self.ignored and not assumed:
                raise InputError(f"Unexpected input {name!r}; {self._takes()}.")
        return feed

    def lengths(self, feed: Mapping[str, np.ndarray]) -> tuple[np.ndarray, int]:
        """Each row's number of real tokens, and the padded length."""
        length = feed[self.length_input].shape[1] if self.length_input else 0
        if self.padding is None:
            return np.full(len(feed[self.inputs[0].name]), length), length
        return (feed[self.padding.input] != self.padding.value).sum(1), length

    def real(self, feed: Mapping[str, np.ndarray]) -> np.ndarray | None:
        """True on the tokens that are not padding. None for a model that has none."""
        return feed[self.padding.input] != self.padding.value if self.padding else None

    def of_row(self, results: Mapping[str, Any], place: int, length: int) -> dict[str, np.ndarray]:
        """The model's outputs for one row of a batch that is padded on the right."""
        ends = dict.fromkeys(self.per_token_outputs, length)
        return {
            n: results[n][place, : ends[n]] if n in ends else results[n][place]
            for n in self.outputs
        }

    def _takes(self) -> str:
        return "the model was compiled to take " + ", ".join(spec.name for spec in self.inputs)


def as_array(spec: InputSpec, item: Any) -> np.ndarray:
    try:
        array = np.asarray(item.detach().cpu() if hasattr(item, "detach") else item)
        if array.dtype == spec.dtype:
            return array
        converted = array.astype(spec.dtype)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The input {spec.name!r} is not a rectangular array of numbers ({error}). "
            "Tokenize with padding=True."
        ) from error
    if converted.dtype.kind != "f" and not np.array_equal(converted, array):
        raise InputError(f"The input {spec.name!r} holds {array.dtype}; expected {spec.dtype}.")
    return converted


def _check_shape(spec: InputSpec, shape: tuple[int, ...], sizes: dict[str, int]) -> None:
    axes = [Axis("batch", 1, None), *spec.axes]
    if len(shape) != len(axes):
        raise _shape_error(spec, shape, f"expected [{', '.join(map(_shown, axes))}]")
    for index, (axis, size) in enumerate(zip(axes, shape)):
        if axis.name is None:
            if size != axis.low:
                raise _shape_error(spec, shape, f"axis {index} must be {axis.low}")
        elif size < axis.low:
            raise _shape_error(spec, shape, f"its {axis.name} must be at least {axis.low}")
        elif axis.high is not None and size > axis.high:
            problem = f"the model takes a {axis.name} of at most {axis.high}"
            raise _shape_error(spec, shape, f"{problem}. Tokenize with truncation=True")
        elif sizes.setdefault(axis.name, size) != size:
            problem = f"the other inputs have a {axis.name} of {sizes[axis.name]}"
            raise _shape_error(spec, shape, problem)


def _shown(axis: Axis) -> str:
    return axis.name or str(axis.low)


def _shape_error(spec: InputSpec, shape: tuple[int, ...], problem: str) -> InputError:
    return InputError(f"The input {spec.name!r} has shape {list(shape)}; {problem}.")
