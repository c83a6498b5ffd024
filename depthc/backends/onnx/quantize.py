"""int8 matrix products, with a scale for each token and for each output channel.

ONNX Runtime's dynamic quantizer takes one scale for the whole batch, which lets a row change its
neighbours' answers. A scale per token does not, and needs no calibration data.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, fx

from depthc.backends.onnx.kernels import bias_gelu, kernel
from depthc.backends.onnx.scope import CONTRIB, Scope
from depthc.compiler.graphs import constant_nodes, dims, op_name, replace_node

# x86 without VNNI adds pairs of u8 * s8 products in 16 bits: 2 * 255 * 64 is the most that fits.
WEIGHT_LIMIT = 64

# Most activations are symmetric about zero. GELU's never fall below -0.17, so they get nearly all
# of the codes for their positive side.
_ZERO_POINT = 128
_GELU_ZERO_POINT = 16
_GELU_LEAST_RANGE = 0.17 * (255 - _GELU_ZERO_POINT) / _GELU_ZERO_POINT


def quantize(graph: fx.Graph) -> None:
    """Rewrite every product with a constant matrix."""
    for node in weight_products(graph):
        with graph.inserting_before(node):
            replace_node(node, _quantized_product(graph, node.args[0], node.all_input_nodes[-1]))


def weight_products(graph: fx.Graph) -> list[fx.Node]:
    constants = constant_nodes(graph)
    return [
        node
        for node in graph.nodes
        if op_name(node) in ("matmul", "mm") and node not in constants
        if (weight := node.all_input_nodes[-1]) in constants and len(dims(weight)) == 2
    ]


def _quantized_product(graph: fx.Graph, x: Any, weight: fx.Node) -> fx.Node:
    """Nodes for `x @ weight`. Products that read one input share its quantization."""
    after_gelu = x.target is bias_gelu or op_name(x) == "gelu"
    zero_point = _GELU_ZERO_POINT if after_gelu else _ZERO_POINT
    if "quantized" not in x.meta:
        ranges = graph.call_function(gelu_ranges if after_gelu else token_ranges, (x,))
        x.meta["quantized"] = graph.call_function(token_codes, (x, ranges, zero_point)), ranges
    codes = graph.call_function(weight_codes, (weight,))
    scales = graph.call_function(product_scales, (weight, zero_point))
    return graph.call_function(int8_product, (*x.meta["quantized"], codes, scales, zero_point))


def weight_codes(weight: Tensor) -> Tensor:
    return (weight / _channel_steps(weight)).round_().to(torch.int8)


def product_scales(weight: Tensor, zero_point: int) -> Tensor:
    """What turns a product of codes into floats, but for each token's range."""
    return _channel_steps(weight) / (255 - zero_point)


def _channel_steps(weight: Tensor) -> Tensor:
    return weight.abs().amax(dim=0).clamp(min=1e-20) / WEIGHT_LIMIT


@kernel
def token_ranges(scope: Scope, x: ir.Value) -> ir.Value:
    return scope.op("ReduceMax", scope.op("Abs", x), [-1])


@kernel
def gelu_ranges(scope: Scope, x: ir.Value) -> ir.Value:
    return scope.op("Max", scope.op("ReduceMax", x, [-1]), np.float32(_GELU_LEAST_RANGE))


@kernel
def token_codes(scope: Scope, x: ir.Value, ranges: ir.Value, zero_point: int) -> ir.Value:
    """A token of zeros gets arbitrary codes here, which its range of zero then cancels."""
    step = np.float32(1 / (255 - zero_point))
    return scope.op("QuantizeLinear", scope.op("Div", x, ranges), step, np.uint8(zero_point))


@kernel
def int8_product(
    scope: Scope, codes: ir.Value, ranges: ir.Value, weight: Tensor, scales: Tensor, zero_point: int
) -> ir.Value:
    inputs = codes, weight, ranges, scales, np.uint8(zero_point)
    return scope.op("MatMulIntegerToFloat", *inputs, domain=CONTRIB)
