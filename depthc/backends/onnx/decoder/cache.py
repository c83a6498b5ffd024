"""The cache's inputs and outputs, and the attention kernel that joins them.

Bind a slot's input and output to one buffer, and ONNX Runtime updates it in place. The inputs
default to empty, so that the model also runs on `input_ids` and `attention_mask` alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from depthc.backends.onnx.decoder.layout import Layout
from depthc.backends.onnx.decoder.projection import Tables
from depthc.backends.onnx.scope import CONTRIB, Scope
from depthc.compiler.attention import Attention
from depthc.runtime.signature import PAST_INPUT, PRESENT_OUTPUT

_HEAD_MULTIPLE = 8  # The kernel takes no other sizes, so heads are padded with zeros.
_PARTS = ("key", "value")
_UNUSED_INPUTS = 7  # Between the sines and the count of each sequence's new tokens.


@dataclass(frozen=True)
class Slot:
    layout: Layout
    attention: Attention
    tables: Tables | None
    past: list[ir.Value]
    has_room: ir.Value  # Whether `past` is long enough for the new tokens too.

    def attend(
        self, scope: Scope, projected: ir.Value, sequences: ir.Value | None = None
    ) -> list[ir.Value]:
        """The result, the keys and the values. Sequences that are not chosen attend to nothing."""
        layout, spec = self.layout, self.attention
        lasts, counts = layout.last_positions, layout.counts
        if sequences is not None:
            lasts = scope.op("Where", sequences, lasts, np.int32(0))
            counts = scope.op("Where", sequences, counts, np.int32(1))
        result, *present = self._kernel(scope, projected, lasts, counts, spec.heads, spec.window)
        return [_resize_heads(scope, result, _padded(spec.size), spec.size), *present]

    def write(self, scope: Scope, keys_and_values: ir.Value) -> list[ir.Value]:
        """Takes them by token, for a visit in which no token attends."""
        layout, spec = self.layout, self.attention

        def in_place(inner: Scope) -> list[ir.Value]:
            padded = _resize_heads(inner, keys_and_values, spec.size, _padded(spec.size))
            keys, values = inner.ops(2, "Split", padded, axis=2, num_outputs=2)
            if self.tables is not None:
                turning = keys, *self.tables, layout.positions
                keys = inner.op("RotaryEmbedding", *turning, num_heads=spec.key_heads)
            places, shape = layout.in_cache(spec.key_heads), [0, spec.key_heads, -1]
            return [
                inner.op("ScatterND", past, places, inner.op("Reshape", new, shape))
                for past, new in zip(self.past, (keys, values), strict=True)
            ]

        def growing(inner: Scope) -> list[ir.Value]:
            """The kernel can lengthen a cache, so it runs with blank queries that see one key."""
            parts = layout.zeros(spec.key_heads * spec.size), layout.spread(inner, keys_and_values)
            projected = inner.op("Concat", *parts, axis=2)
            lasts, counts = layout.last_positions, layout.counts
            return self._kernel(inner, projected, lasts, counts, spec.key_heads, 1)[1:]

        return scope.if_(self.has_room, in_place, growing)

    def _kernel(
        self,
        scope: Scope,
        projected: ir.Value,
        lasts: ir.Value,
        counts: ir.Value,
        heads: int,
        window: int | None,
    ) -> list[ir.Value]:
        spec = self.attention
        projected = _resize_heads(scope, projected, spec.size, _padded(spec.size))
        return scope.ops(
            3,
            "GroupQueryAttention",
            *(projected, None, None, *self.past, lasts, self.layout.longest),
            *(self.tables or (None, None)),
            *[None] * _UNUSED_INPUTS,
            counts,
            domain=CONTRIB,
            num_heads=heads,
            kv_num_heads=spec.key_heads,
            scale=float(spec.scale),
            local_window_size=window or -1,
            do_rotary=int(self.tables is not None),
        )


class Cache:
    def __init__(self, scope: Scope, layout: Layout) -> None:
        self.scope = scope
        self.layout = layout
        self._filled: list[tuple[Sequence[ir.Value], list[Any]]] = []
        self._has_room: ir.Value | None = None
        self._shapes: dict[tuple[int, int], ir.Value] = {}

    def next_slot(self, attention: Attention, tables: Tables | None) -> Slot:
        heads, size, op = attention.key_heads, _padded(attention.size), self.scope.op
        past = []
        for part in _PARTS:
            name = PAST_INPUT.format(len(self._filled), part)
            empty = np.zeros((0, heads, 0, size), np.float32)
            given = self.scope.optional_input(name, empty, ["cached", heads, "capacity", size])
            if (heads, size) not in self._shapes:
                sizes = self.layout.sequences, op("Shape", given, start=1)
                self._shapes[heads, size] = op("Concat", *sizes, axis=0)
            # This gives the default the batch's size. It shares a real cache's memory.
            past.append(op("Reshape", given, self._shapes[heads, size], allowzero=1))
        if self._has_room is None:
            capacity = op("Cast", op("Gather", op("Shape", past[0]), 2), to=ir.DataType.INT32)
            self._has_room = op("GreaterOrEqual", capacity, self.layout.longest)
        return Slot(self.layout, attention, tables, past, self._has_room)

    def fill(self, slot: Slot, present: Sequence[ir.Value]) -> None:
        spec = slot.attention
        self._filled.append((present, ["batch", spec.key_heads, "total", _padded(spec.size)]))

    def declare_outputs(self) -> None:
        for number, (present, shape) in enumerate(self._filled):
            for part, value in zip(_PARTS, present, strict=True):
                name = PRESENT_OUTPUT.format(number, part)
                self.scope.output(name, value, ir.DataType.FLOAT, shape)


def _padded(size: int) -> int:
    return -(-size // _HEAD_MULTIPLE) * _HEAD_MULTIPLE


def _resize_heads(scope: Scope, joined: ir.Value, size: int, wanted: int) -> ir.Value:
    if size == wanted:
        return joined
    heads = scope.op("Reshape", joined, [0, 0, -1, size])
    return scope.op("Reshape", scope.op("Pad", heads, [0, wanted - size], None, [3]), [0, 0, -1])
