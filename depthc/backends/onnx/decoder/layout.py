"""Where the real tokens of one call lie, as ONNX values.

The stream is [tokens, 1, width]. Attention wants [sequences, chunk, width], with each sequence's
tokens first and its padding after them.
"""

from __future__ import annotations

from functools import cache, cached_property

import numpy as np
import onnx_ir as ir

from depthc.backends.onnx.pack import places_of
from depthc.backends.onnx.scope import Scope

_INT32, _INT64, _BOOL = ir.DataType.INT32, ir.DataType.INT64, ir.DataType.BOOL
_END = np.iinfo(np.int64).max


class Layout:
    """Every value is made in the outermost graph. Those that nothing reads are removed later."""

    def __init__(self, scope: Scope, ids: ir.Value, mask: ir.Value) -> None:
        op = self._op = scope.op
        real = op("Cast", op("Cast", mask, to=_BOOL), to=_INT64)
        self.length = op("Shape", ids, start=1)
        self.new = self.last_columns(real, self.length)  # [sequences, length], 1 on real tokens.
        flat = op("Reshape", self.new, [-1])
        places = places_of(scope, flat)

        def by_token(grid: ir.Value) -> ir.Value:
            return op("Unsqueeze", op("Gather", op("Reshape", grid, [-1]), places), [1])

        def before(counted: ir.Value, axis: int) -> ir.Value:
            return op("CumSum", counted, axis, exclusive=1)

        self.ids = by_token(ids)
        self.positions = by_token(self.last_columns(before(real, 1), self.length))
        self.owners = op("Div", places, self.length)
        count = op("Size", places)
        last = op("Sub", count, 1)
        self.numbers = op("Unsqueeze", op("Range", 0, count, 1), [1])
        # For each place in the input, its token; for padding, one near it.
        self.at_place = op("Reshape", op("Min", before(flat, 0), last), op("Shape", ids))

        counts = op("ReduceSum", self.new, [1], keepdims=0)
        totals = op("ReduceSum", real, [1], keepdims=0)
        chunk = op("Range", 0, op("ReduceMax", counts, keepdims=0), 1)
        slots = op("Min", op("Add", op("Unsqueeze", before(counts, 0), [1]), chunk), last)
        self.chunk_mask = op("Less", chunk, op("Unsqueeze", counts, [1]))
        self._slots = op("Pad", op("Unsqueeze", slots, [2]), [0, 0, 0, 0, 0, 1])
        homes = op("Unsqueeze", self.owners, [1]), by_token(before(self.new, 1))
        self.homes = op("Unsqueeze", op("Concat", *homes, axis=1), [1])

        # The kernel refuses an empty sequence, so one is given a token that nothing reads.
        absent = op("Cast", op("Equal", totals, 0), to=_INT64)
        self.last_positions = op("Cast", op("Sub", op("Add", totals, absent), 1), to=_INT32)
        self.counts = op("Cast", op("Add", counts, absent), to=_INT32)
        self.longest = op("Cast", op("Gather", op("Shape", mask), 1), to=_INT32)
        self.sequences = op("Shape", ids, end=1)
        self.zeros, self.in_cache = cache(self._zeros), cache(self._in_cache)

    def last_columns(self, grid: ir.Value, count: ir.Value) -> ir.Value:
        """All of them for a count of 0."""
        return self._op("Slice", grid, self._op("Neg", count), [_END], [1])

    def spread(self, scope: Scope, by_token: ir.Value) -> ir.Value:
        return scope.op("GatherND", by_token, self._slots)

    def _zeros(self, width: int) -> ir.Value:
        """A chunk for some of the tokens to be scattered into."""
        shape = self._op("Concat", self._op("Shape", self.chunk_mask), [width], axis=0)
        return self._op("ConstantOfShape", shape)

    def _in_cache(self, heads: int) -> ir.Value:
        """[tokens, heads, 3]: the sequence, the head and the position."""
        op = self._op
        owners, positions = (
            op("Unsqueeze", self.owners, [1, 2]),
            op("Unsqueeze", self.positions, [2]),
        )
        by_token = op("Concat", owners, op("Mul", owners, 0), positions, axis=2)
        return op("Add", by_token, [[0, head, 0] for head in range(heads)])

    @cached_property
    def all_real(self) -> ir.Value:
        """The mask that a gate gets for rows of one token."""
        return self._op("Expand", True, self._op("Shape", self.numbers))
