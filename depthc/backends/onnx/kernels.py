"""Fused kernels. A rewritten graph calls them like any op; lowering gives them a Scope."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from depthc.backends.onnx.scope import CONTRIB, Scope

KERNELS: set[Callable[..., Any]] = set()


def kernel[F: Callable[..., Any]](emit: F) -> F:
    KERNELS.add(emit)
    return emit


@kernel
def add_bias(scope: Scope, x: ir.Value, bias: Any) -> ir.Value:
    return scope.op("Add", x, bias)


@kernel
def bias_gelu(scope: Scope, x: ir.Value, bias: Any, approximate: str) -> ir.Value:
    return scope.op("FastGelu" if approximate == "tanh" else "BiasGelu", x, bias, domain=CONTRIB)


@kernel
def rms_norm(scope: Scope, x: ir.Value, scale: Any, epsilon: float) -> ir.Value:
    return scope.op("RMSNormalization", x, scale, axis=-1, epsilon=epsilon)


@kernel
def split_rows(scope: Scope, x: ir.Value, ends: ir.Value, count: int) -> list[ir.Value]:
    ends = scope.op("Cast", ends, to=ir.DataType.INT64)
    sizes = scope.op("Sub", ends, scope.op("Pad", ends, [1, -1]))
    return scope.ops(count, "Split", x, sizes, axis=0)


@kernel
def join_rows(scope: Scope, *parts: ir.Value) -> ir.Value:
    return scope.op("Concat", *parts, axis=0)


@kernel
def attention(scope: Scope, *inputs: Any, **attributes: Any) -> ir.Value:
    """Takes [rows, heads, tokens, size], or [rows, tokens, heads * size] with the head counts."""
    return scope.op("Attention", *inputs, **attributes)


@kernel
def full_mask(scope: Scope, mask: ir.Value, query: ir.Value, key: ir.Value) -> ir.Value:
    """Attention broadcasts a mask over rows and heads, but not over tokens."""
    lengths = [scope.op("Shape", operand, start=-2, end=-1) for operand in (query, key)]
    return scope.op("Expand", mask, scope.op("Concat", *lengths, axis=0))
