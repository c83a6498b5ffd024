"""int8 matrix products, with a scale for each token and for each output channel.

ONNX Runtime's dynamic quantizer takes one scale for the whole batch, which lets a row change its
neighbours' answers. A scale per token does not, and needs no calibration data.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from depthc.backends.onnx.kernels import CONTRIB, onnx_op

# x86 without VNNI adds pairs of u8 * s8 products in 16 bits: 2 * 255 * 64 is the most that fits.
WEIGHT_LIMIT = 64
_ZERO_POINT = 128
_TINY = 1e-20


def quantized_product(graph: fx.Graph, x: Any, weight: fx.Node) -> fx.Node:
    """Nodes for `x @ weight.T`. Products that read one input share its quantization."""
    if "quantized" not in x.meta:
        scales = graph.call_function(token_scales, (x,))
        x.meta["quantized"] = graph.call_function(token_codes, (x, scales)), scales
    channels = graph.call_function(channel_scales, (weight,))
    codes = graph.call_function(weight_codes, (weight, channels))
    return graph.call_function(int8_matmul, (*x.meta["quantized"], codes, channels))


def channel_scales(weight: Tensor) -> Tensor:
    return weight.abs().amax(dim=1).clamp(min=_TINY) / WEIGHT_LIMIT


def weight_codes(weight: Tensor, scales: Tensor) -> Tensor:
    return (weight / scales[:, None]).round_().to(torch.int8).t()


def token_scales(x: Tensor) -> Tensor:
    return x.abs().amax(dim=-1, keepdim=True) / (_ZERO_POINT - 1) + _TINY


def token_codes(x: Tensor, scales: Tensor) -> Tensor:
    inputs = [x / scales, torch.tensor(1.0), _zero_point()]
    return onnx_op("QuantizeLinear", inputs, x.shape, torch.uint8)


def int8_matmul(codes: Tensor, scales: Tensor, weight: Tensor, channels: Tensor) -> Tensor:
    inputs = [codes, weight, scales, channels, _zero_point()]
    shape = [*codes.shape[:-1], weight.shape[1]]
    return onnx_op(f"{CONTRIB}::MatMulIntegerToFloat", inputs, shape)


def _zero_point() -> Tensor:
    return torch.tensor(_ZERO_POINT, dtype=torch.uint8)
