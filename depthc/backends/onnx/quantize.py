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

from depthc.backends.onnx.kernels import kernel
from depthc.backends.onnx.scope import CONTRIB, Scope

# x86 without VNNI adds pairs of u8 * s8 products in 16 bits: 2 * 255 * 64 is the most that fits.
WEIGHT_LIMIT = 64
_ZERO_POINT = np.uint8(128)
_TINY = 1e-20


def quantized_product(graph: fx.Graph, x: Any, weight: fx.Node) -> fx.Node:
    """Nodes for `x @ weight.T`. Products that read one input share its quantization."""
    if "quantized" not in x.meta:
        x.meta["quantized"] = graph.call_function(quantize_tokens, (x,))
    channels = graph.call_function(channel_scales, (weight,))
    codes = graph.call_function(weight_codes, (weight, channels))
    return graph.call_function(int8_product, (x.meta["quantized"], codes, channels))


def channel_scales(weight: Tensor) -> Tensor:
    return weight.abs().amax(dim=1).clamp(min=_TINY) / WEIGHT_LIMIT


def weight_codes(weight: Tensor, scales: Tensor) -> Tensor:
    return (weight / scales[:, None]).round_().to(torch.int8).t()


@kernel
def quantize_tokens(scope: Scope, x: ir.Value) -> tuple[ir.Value, ir.Value]:
    largest = scope.op("ReduceMax", scope.op("Abs", x), [-1])
    scales = scope.op("Add", scope.op("Div", largest, np.float32(127)), np.float32(_TINY))
    return scope.op(
        "QuantizeLinear", scope.op("Div", x, scales), np.float32(1), _ZERO_POINT
    ), scales


@kernel
def int8_product(
    scope: Scope, tokens: tuple[ir.Value, ir.Value], weight: Tensor, channels: Tensor
) -> ir.Value:
    codes, scales = tokens
    inputs = codes, weight, scales, channels, _ZERO_POINT
    return scope.op("MatMulIntegerToFloat", *inputs, domain=CONTRIB)
