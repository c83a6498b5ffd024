"""int8 and int4 for language models: a scale for every few weights, and as few activations.

Their streams have a few huge channels, which would leave nothing of the others under one scale
for a whole token.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping

import onnx_ir as ir
import torch
from torch import Tensor, fx
from torch.nn import functional

from depthc.backends.onnx.decoder.importance import weight_name
from depthc.backends.onnx.kernels import kernel
from depthc.backends.onnx.quantize import weight_products
from depthc.backends.onnx.scope import CONTRIB, Scope
from depthc.compiler.graphs import dims, op_name, replace_node

GROUP = 64  # Groups of 32 round a little better, and decode a tenth slower.

# Where a group's largest weight may land, as a share of the largest code. The best one is kept.
_STRETCHES = {4: (1.0, 0.84, 0.88, 0.92, 0.96, 1.04, 1.08, 1.12, 1.16, 1.22, 1.3), 8: (1.0,)}
_CHUNK = 1 << 17  # Weights at a time, so that the search stays in the processor's cache.
_INT8_PRODUCTS = 4  # MatMulNBits' accuracy level.


def quantize_blockwise(graph: fx.Graph, bits: int, importance: Mapping[str, Tensor]) -> None:
    """Rewrite every product with a constant matrix."""
    products = [
        node
        for node in weight_products(graph)
        if not any(op_name(user) in ("softmax", "topk") for user in node.users)  # Chooses experts.
    ]
    for node in products:
        x, weight = node.args[0], node.all_input_nodes[-1]
        inputs = dims(weight)[0]
        matters = importance.get(weight_name(weight), torch.ones(inputs))
        with graph.inserting_before(node):
            packed = graph.call_function(packed_weight, (weight, matters, bits))
            parts = (graph.call_function(operator.getitem, (packed, i)) for i in range(2))
            args = (x, *parts, inputs, bits)
            replace_node(node, graph.call_function(blockwise_product, args))


def packed_weight(weight: Tensor, importance: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """From [inputs, outputs], the codes as [outputs, groups, bytes], and each group's scale."""
    inputs, outputs = weight.shape
    groups = -(-inputs // GROUP)
    codes = torch.empty(outputs, groups, GROUP * bits // 8, dtype=torch.uint8)
    scales = torch.empty(outputs, groups)
    step = max(1, _CHUNK // inputs)
    for rows in (slice(start, start + step) for start in range(0, outputs, step)):
        signed, scales[rows] = _nearest_codes(_grouped(weight.T[rows]), _grouped(importance), bits)
        plain = (signed + 2 ** (bits - 1)).to(torch.uint8)
        codes[rows] = plain if bits == 8 else plain[..., ::2] | plain[..., 1::2] << 4
    return codes, scales


def _grouped(channels: Tensor) -> Tensor:
    return functional.pad(channels, (0, -channels.shape[-1] % GROUP)).unflatten(-1, (-1, GROUP))


def _nearest_codes(groups: Tensor, importance: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """A scale may be negative, which gives the largest weight the side with one more code."""
    half = 2 ** (bits - 1)
    low, high = groups.aminmax(dim=-1, keepdim=True)
    largest = torch.where(high > -low, high, low)
    unit = groups * (-half / largest.where(largest != 0, 1))
    weighted = groups * importance

    def codes_at(stretch: Tensor | float) -> Tensor:
        return (unit * stretch).round_().clamp_(-half, half - 1)

    def fit(codes: Tensor) -> tuple[Tensor, Tensor]:
        """The weighted least-squares scale, and how much of the weights' energy it accounts for."""
        overlap = (codes * weighted).sum(-1)
        scale = overlap / (codes * codes * importance).sum(-1).clamp(min=1e-9)
        return scale, scale * overlap

    stretches = _STRETCHES[bits]
    best = torch.stack([fit(codes_at(stretch))[1] for stretch in stretches], -1).argmax(-1)
    codes = codes_at(torch.tensor(stretches)[best].unsqueeze(-1))
    return codes, fit(codes)[0]


@kernel
def blockwise_product(
    scope: Scope, x: ir.Value, codes: Tensor, scales: Tensor, inputs: int, bits: int
) -> ir.Value:
    sizes = {"K": inputs, "N": len(codes), "bits": bits, "block_size": GROUP}
    return scope.op(
        "MatMulNBits", x, codes, scales, domain=CONTRIB, accuracy_level=_INT8_PRODUCTS, **sizes
    )
