"""Fused kernels. A rewritten graph calls them like any op; lowering gives them a Scope."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import onnx_ir as ir

from depthc.backends.onnx.scope import CONTRIB, Scope

F = TypeVar("F", bound=Callable[..., Any])

KERNELS: set[Callable[..., Any]] = set()


def kernel(emit: F) -> F:
    KERNELS.add(emit)
    return emit


@kernel
def add_bias(scope: Scope, x: ir.Value, bias: Any) -> ir.Value:
    return scope.op("Add", x, bias)


@kernel
def bias_gelu(scope: Scope, x: ir.Value, bias: Any, approximate: str) -> ir.Value:
    return scope.op("FastGelu" if approximate == "tanh" else "BiasGelu", x, bias, domain=CONTRIB)


@kernel
def attention(scope: Scope, *inputs: Any, **attributes: Any) -> ir.Value:
    """Takes [rows, heads, tokens, size], or [rows, tokens, heads * size] with the head counts."""
    return scope.op("Attention", *inputs, **attributes)


@kernel
def full_mask(scope: Scope, mask: ir.Value, query: ir.Value, key: ir.Value) -> ir.Value:
    """Attention broadcasts a mask over rows and heads, but not over tokens."""
    lengths = [scope.op("Shape", operand, start=-2, end=-1) for operand in (query, key)]
    return scope.op("Expand", mask, scope.op("Concat", *lengths, axis=0))
