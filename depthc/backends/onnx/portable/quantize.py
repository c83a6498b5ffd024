"""int8 as TensorRT takes it: products between QuantizeLinear and DequantizeLinear.

Each token is first divided by its own range. The scale in the graph is then a constant, as TensorRT
needs, with no data to calibrate on, and rows cannot affect each other.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import from_torch_dtype
from torch import Tensor, fx

from depthc.backends.onnx.kernels import kernel
from depthc.backends.onnx.quantize import weight_products
from depthc.backends.onnx.scope import Scope
from depthc.compiler.graphs import replace_node, value

_LIMIT = 127


def quantize_weights(graph: fx.Graph) -> None:
    """For a language model, whose small channels one scale for a token would lose.

    Decoding is bound by reading the weights, so the tokens stay as they are.
    """
    for node in weight_products(graph):
        x, weight = node.args[0], node.all_input_nodes[-1]
        with graph.inserting_before(node):
            parts = (graph.call_function(part, (weight,)) for part in (_codes, _steps))
            replace_node(
                node, graph.call_function(widened_product, (x, *parts, value(weight).dtype))
            )


def quantize_in_pairs(graph: fx.Graph) -> None:
    products, rounded = weight_products(graph), dict[Any, fx.Node]()
    for node in products:
        x, weight = node.args[0], node.all_input_nodes[-1]
        with graph.inserting_before(node):
            if x not in rounded:
                rounded[x] = graph.call_function(rounded_tokens, (x,))
            parts = (graph.call_function(part, (weight,)) for part in (_codes, _steps))
            replace_node(
                node, graph.call_function(paired_product, (rounded[x], *parts, value(weight).dtype))
            )


def _codes(weight: Tensor) -> Tensor:
    return (weight / _steps(weight)).round_().to(torch.int8)


def _steps(weight: Tensor) -> Tensor:
    return weight.abs().amax(dim=0).float().clamp(min=1e-20) / _LIMIT


@kernel
def rounded_tokens(scope: Scope, x: ir.Value) -> tuple[ir.Value, ir.Value]:
    x, step = scope.op("Cast", x, to=ir.DataType.FLOAT), (np.float32(1 / _LIMIT), np.int8(0))
    ranges = scope.op("Max", scope.op("ReduceMax", scope.op("Abs", x), [-1]), np.float32(1e-20))
    codes = scope.op("QuantizeLinear", scope.op("Div", x, ranges), *step)
    return scope.op("DequantizeLinear", codes, *step), ranges


@kernel
def paired_product(
    scope: Scope,
    tokens: tuple[ir.Value, ir.Value],
    codes: Tensor,
    steps: Tensor,
    dtype: torch.dtype,
) -> ir.Value:
    product = scope.op(
        "Mul", scope.op("MatMul", tokens[0], _widened(scope, codes, steps)), tokens[1]
    )
    return scope.op("Cast", product, to=from_torch_dtype(dtype))


@kernel
def widened_product(
    scope: Scope, x: ir.Value, codes: Tensor, steps: Tensor, dtype: torch.dtype
) -> ir.Value:
    weight = scope.op("Cast", _widened(scope, codes, steps), to=from_torch_dtype(dtype))
    return scope.op("MatMul", x, weight)


def _widened(scope: Scope, codes: Tensor, steps: Tensor) -> ir.Value:
    return scope.op("DequantizeLinear", codes, steps, np.zeros(len(steps), np.int8), axis=1)
