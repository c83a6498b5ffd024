"""Lowers ReadPath."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from depthc.backends.onnx.scope import Scope
from depthc.compiler.ops import ReadPath
from depthc.runtime.signature import PATH_INPUT


def read_path(read: ReadPath, scope: Scope, rows: ir.Value) -> ir.Value:
    """[rows, visits]. Each lookup fails the call on a number out of its range."""
    count, op = read.block_count, scope.op
    path = scope.optional_input(PATH_INPUT, np.arange(count)[None], ["paths", "steps"])
    real = op("GreaterOrEqual", path, 0)
    turns = op("LessOrEqual", path, op("Pad", path, [1, -1], -1, [1]))
    sweeps = op("CumSum", op("Cast", op("And", turns, real), to=ir.DataType.INT64), 1)
    in_sweep = op("Gather", np.eye(read.sweeps, dtype=np.float32), sweeps)
    blocks = np.eye(count + 1, count, -1, np.float32)  # Row 0 is for padding.
    at_block = op("Gather", blocks, op("Add", op("Max", path, -1), 1))
    visits = op("Flatten", op("MatMul", op("Transpose", in_sweep, perm=[0, 2, 1]), at_block))
    return op("Expand", visits, op("Concat", rows, [1], axis=0))
