"""The ATen ops whose usual translation needs a later opset, or a type that TensorRT 8.5 lacks."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from onnx_ir.tensor_adapters import from_torch_dtype

from depthc.backends.onnx.aten import REDUCTIONS, TRANSLATIONS, Translation
from depthc.backends.onnx.call import Call
from depthc.compiler.graphs import dims, op_name, value

_FLOAT = torch.float32
_HIDDEN_AWAY = {torch.float16: -3e4, _FLOAT: -1e30}


def _silu(c: Call) -> Any:
    return c.op("Mul", c["self"], c.op("Sigmoid", c["self"]))


def _gelu(c: Call) -> Any:
    x = c["self"]
    if c["approximate"] == "tanh":
        # x * (1 + a * x * x), with x clipped where tanh is flat, so that fp16 cannot overflow.
        near = c.op("Clip", x, c.cast(-10.0), c.cast(10.0))
        cubic = c.op("Add", c.op("Mul", c.op("Mul", near, near), c.cast(0.044715)), c.cast(1.0))
        curve = c.op("Tanh", c.op("Mul", c.op("Mul", near, cubic), c.cast(math.sqrt(2 / math.pi))))
    else:
        curve = c.op("Erf", c.op("Div", x, c.cast(math.sqrt(2))))
    return c.op("Mul", c.op("Mul", x, c.op("Add", curve, c.cast(1.0))), c.cast(0.5))


def _norm(c: Call) -> Any:
    """Written out, with its sums in fp32."""
    x, axes = c.cast(c.given["input"], _FLOAT), list(range(-len(c["normalized_shape"]), 0))
    if op_name(c.node) == "layer_norm":
        x = c.op("Sub", x, c.op("ReduceMean", x, axes))
    squares = c.op("ReduceMean", c.op("Pow", x, np.float32(2)), axes)
    epsilon = np.float32(c["eps"] or torch.finfo(_FLOAT).eps)
    result = _back(c, c.op("Div", x, c.op("Sqrt", c.op("Add", squares, epsilon))), _FLOAT)
    for op_type, name in (("Mul", "weight"), ("Add", "bias")):
        if c.given.get(name) is not None:
            result = c.op(op_type, result, c[name])
    return result


def _attention(c: Call) -> Any:
    query, key = (dims(c.given[name]) for name in ("query", "key"))
    if query[1:-2] != key[1:-2] and key[1] != 1:
        return None
    order = [*range(len(key) - 2), len(key) - 1, len(key) - 2]
    # Scaling first keeps the scores within fp16.
    scaled = c.op("Mul", c["query"], c.cast(c["scale"] or 1 / math.sqrt(query[-1])))
    scores, mask = c.op("MatMul", scaled, c.op("Transpose", c["key"], perm=order)), c["attn_mask"]
    if c["is_causal"]:
        rows, columns = (
            c.op("Range", 0, c.op("Gather", c.op("Shape", scores), len(key) - back), 1)
            for back in (2, 1)
        )
        mask = c.op("GreaterOrEqual", c.op("Unsqueeze", rows, [1]), columns)
    if c["is_causal"] or (mask is not None and value(c.given["attn_mask"]).dtype == torch.bool):
        mask = c.op("Where", mask, c.cast(0.0), c.cast(_HIDDEN_AWAY[c.dtype]))
    scores = scores if mask is None else c.op("Add", scores, mask)
    return c.op("MatMul", c.op("Softmax", scores, axis=-1), c["value"])


def _reduce(c: Call) -> Any:
    """TensorRT 8.5 reduces floats only. They hold whole numbers exactly, up to 16 million."""
    dtype = c.dtype if c.dtype.is_floating_point else _FLOAT
    x, name = c.cast(c.given["self"], dtype), op_name(c.node)
    if name == "cumsum":
        return _back(c, c.op("CumSum", x, c["dim"]), dtype)
    axes = np.array(c.given.get("dim") or [], np.int64)
    return _back(c, c.op(REDUCTIONS[name], x, axes, keepdims=int(c.given.get("keepdim", 0))), dtype)


def _argmax(c: Call) -> Any:
    if c["dim"] is None:
        return None
    return c.op(
        "ArgMax", c.cast(c.given["self"], _FLOAT), axis=c.axis(), keepdims=int(c["keepdim"])
    )


def _pad(c: Call) -> Any:
    if c["mode"] != "constant":
        return None
    spare = [0] * (len(c.input_dims) - len(c["pad"]) // 2)
    pads = c.shape([*spare, *c["pad"][-2::-2], *spare, *c["pad"][::-2]])
    return c.op("Pad", c["self"], pads, c.cast(c.given["value"] or 0))


def _embedding(c: Call) -> Any:
    return c.op("Gather", c["weight"], c["indices"])


def _back(c: Call, result: Any, dtype: torch.dtype) -> Any:
    return result if dtype == c.dtype else c.op("Cast", result, to=from_torch_dtype(c.dtype))


def portable_translations(has_layer_norm: bool) -> dict[str, Translation]:
    own = {"silu": _silu, "gelu": _gelu, "rms_norm": _norm, "argmax": _argmax, "pad": _pad}
    own |= {"scaled_dot_product_attention": _attention, "embedding": _embedding}
    own |= dict.fromkeys([*REDUCTIONS, "cumsum"], _reduce)
    return TRANSLATIONS | own | ({} if has_layer_norm else {"layer_norm": _norm})
