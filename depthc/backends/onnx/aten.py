"""The ATen ops that transformers are made of, as ONNX ops.

torch's exporter knows far more, but takes about a second a call, so it is kept for the ops that
are missing here, and for the cases that a translation declines by returning None.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import fx

from depthc.backends.onnx.call import Call
from depthc.backends.onnx.scope import CONTRIB
from depthc.compiler.graphs import dims, is_tensor, op_name, value

Translation = Callable[[Call], Any]

TRANSLATIONS: dict[str, Translation] = {}

_END = np.iinfo(np.int64).max
_ROWS_AT_ONCE = 4096


def _translates(*names: str) -> Callable[[Translation], Translation]:
    def register(translation: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(names, translation))
        return translation

    return register


# Elementwise ops.

_UNARY = [
    "abs",
    "ceil",
    "cos",
    "erf",
    "exp",
    "floor",
    "log",
    "neg",
    "sigmoid",
    "sign",
    "sin",
    "sqrt",
    "tanh",
]
_ARITHMETIC = ["add", "sub", "mul", "div"]
_COMPARISONS = {"lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}
_LOGIC = {"__and__": "And", "bitwise_and": "And", "__or__": "Or", "bitwise_or": "Or"}


@_translates(*_UNARY, "relu")
def _unary(c: Call) -> Any:
    fits = c.dtype in (torch.float32, torch.float16) or op_name(c.node) in ("abs", "neg", "sign")
    return c.op(op_name(c.node).capitalize(), *c.operands("self")) if fits else None


@_translates("rsqrt")
def _rsqrt(c: Call) -> Any:
    return c.op("Reciprocal", c.op("Sqrt", *c.operands("self")))


@_translates("silu")
def _silu(c: Call) -> Any:
    return c.op("QuickGelu", c["self"], alpha=1.0, domain=CONTRIB)


@_translates("gelu")
def _gelu(c: Call) -> Any:
    return c.op("Gelu", c["self"], approximate=c["approximate"])


@_translates(*_ARITHMETIC, "rsub")
def _arithmetic(c: Call) -> Any:
    if c.given.get("alpha", 1) != 1 or c.given.get("rounding_mode") or c.dtype == torch.bool:
        return None
    if op_name(c.node) == "rsub":
        return c.op("Sub", *c.operands("other", "self"))
    return c.op(op_name(c.node).capitalize(), *c.operands("self", "other"))


@_translates("pow")
def _pow(c: Call) -> Any:
    return c.op("Pow", *c.operands("self", "exponent"))


@_translates(*_COMPARISONS, "eq", "ne")
def _compare(c: Call) -> Any:
    sides = (c.given["self"], c.given["other"])
    # A size promotes as any Python int does.
    common = torch.result_type(*(value(s) if is_tensor(s) else _or_zero(s) for s in sides))
    operands = c.operands("self", "other", dtype=torch.int32 if common == torch.bool else common)
    result = c.op(_COMPARISONS.get(op_name(c.node), "Equal"), *operands)
    return c.op("Not", result) if op_name(c.node) == "ne" else result


def _or_zero(number: Any) -> Any:
    return 0 if isinstance(number, fx.Node) else number


@_translates(*_LOGIC, "bitwise_not")
def _logic(c: Call) -> Any:
    if c.dtype != torch.bool:
        return None
    return c.op(_LOGIC.get(op_name(c.node), "Not"), *c.operands(*c.given))


@_translates("where", "masked_fill")
def _where(c: Call) -> Any:
    if c.dtype == torch.bool or len(c.given) < 3:  # ONNX Runtime has no Where for bools.
        return None
    if "mask" in c.given:
        return c.op("Where", c["mask"], *c.operands("value", "self"))
    return c.op("Where", c["condition"], *c.operands("self", "other"))


@_translates("clamp")
def _clamp(c: Call) -> Any:
    (result,) = c.operands("self")
    for bound, op_type in (("min", "Max"), ("max", "Min")):
        if c.given[bound] is not None:
            result = c.op(op_type, result, *c.operands(bound))
    return result


@_translates("to", "_to_copy", "type_as")
def _cast(c: Call) -> Any:
    return c.operands("self")[0]


@_translates("reciprocal")
def _reciprocal(c: Call) -> Any:
    return c.op("Reciprocal", *c.operands("self"))


# Shapes and indexing.


@_translates("sym_size")
def _size(c: Call) -> Any:
    return c.sizes(c.axis(), c.axis() + 1)


@_translates("item")
def _item(c: Call) -> Any:
    return c.op("Reshape", c["self"], [1])


@_translates("reshape")
def _reshape(c: Call) -> Any:
    return c.op("Reshape", c["self"], c.shape(c["shape" if "shape" in c.given else "size"]))


@_translates("flatten")
def _flatten(c: Call) -> Any:
    return _regroup(c, c.axis("start_dim"), c.axis("end_dim"), [-1])


@_translates("unflatten")
def _unflatten(c: Call) -> Any:
    return _regroup(c, c.axis(), c.axis(), c["sizes"])


def _regroup(c: Call, first: int, last: int, sizes: list[Any]) -> Any:
    """Replace a range of axes. In ONNX's Reshape, 0 keeps an axis as it is."""
    after = [c.sizes(last + 1, len(c.input_dims))] if last + 1 < len(c.input_dims) else []
    return c.op("Reshape", c["self"], c.shape([*[0] * first, *sizes, *after]))


@_translates("transpose")
def _transpose(c: Call) -> Any:
    order, first, second = list(range(len(c.input_dims))), c.axis("dim0"), c.axis("dim1")
    order[first], order[second] = second, first
    return c.op("Transpose", c["self"], perm=order)


@_translates("permute")
def _permute(c: Call) -> Any:
    return c.op("Transpose", c["self"], perm=[axis % len(c.input_dims) for axis in c["dims"]])


@_translates("unsqueeze")
def _unsqueeze(c: Call) -> Any:
    return c.op("Unsqueeze", c["self"], [c["dim"]])


@_translates("squeeze")
def _squeeze(c: Call) -> Any:
    if not isinstance(c.given.get("dim"), int) or not c.input_dims:
        return None
    return c.op("Squeeze", c["self"], [c["dim"]]) if c.input_dims[c["dim"]] == 1 else c["self"]


@_translates("expand")
def _expand(c: Call) -> Any:
    sizes = [1 if isinstance(size, int) and size == -1 else size for size in c["size"]]
    return c.op("Expand", c["self"], c.shape(sizes))


@_translates("repeat")
def _repeat(c: Call) -> Any:
    same_rank = len(c["repeats"]) == len(c.input_dims)
    return c.op("Tile", c["self"], c.shape(c["repeats"])) if same_rank else None


@_translates("slice")
def _slice(c: Call) -> Any:
    start, end = (d if c[name] is None else c[name] for name, d in (("start", 0), ("end", _END)))
    return c.op("Slice", c["self"], *(c.shape([n]) for n in (start, end, c["dim"], c["step"])))


@_translates("select", "index_select")
def _select(c: Call) -> Any:
    return c.op("Gather", c["self"], *c.operands("index", dtype=torch.int64), axis=c["dim"])


@_translates("embedding")
def _embedding(c: Call) -> Any:
    """A table that was trained in bf16 loses nothing by being stored so."""
    table = c["weight"]
    parts = table.split(_ROWS_AT_ONCE) if isinstance(table, torch.Tensor) else ()
    if len(parts) > 1 and all(torch.equal(part, part.bfloat16().float()) for part in parts):
        rows = c.op("Gather", table.bfloat16(), c["indices"])
        return c.op("Cast", rows, to=ir.DataType.FLOAT)
    return c.op("Gather", table, c["indices"])


@_translates("gather")
def _gather(c: Call) -> Any:
    return c.op("GatherElements", c["self"], c["index"], axis=c["dim"])


@_translates("index")
def _index(c: Call) -> Any:
    """Integer indices on the leading axes, which broadcast against each other."""
    if not all(is_tensor(i) and value(i).dtype == torch.int64 for i in c.given["indices"]):
        return None
    indices = c["indices"]
    shape = c.op("Shape", c.op("Max", *indices))
    columns = [c.op("Unsqueeze", c.op("Expand", index, shape), [-1]) for index in indices]
    return c.op("GatherND", c["self"], c.op("Concat", *columns, axis=-1))


@_translates("cat")
def _cat(c: Call) -> Any:
    if any(len(dims(part)) != len(dims(c.node)) for part in c.given["tensors"]):
        return None
    return c.op("Concat", *map(c.cast, c.given["tensors"]), axis=c["dim"])


@_translates("chunk", "split", "split_with_sizes", "unbind")
def _split(c: Call) -> Any:
    if not isinstance(c.input_dims[c.axis()], int):
        return None
    if op_name(c.node) == "unbind":
        return [c.op("Gather", c["self"], i, axis=c["dim"]) for i in range(len(value(c.node)))]
    sizes = [int(part.shape[c["dim"]]) for part in value(c.node)]
    return c.ops(len(sizes), "Split", c["self"], sizes, axis=c["dim"])


@_translates("pad")
def _pad(c: Call) -> Any:
    if c["mode"] != "constant":
        return None
    axes = [-1 - index for index in range(len(c["pad"]) // 2)]
    pads = c.shape([*c["pad"][::2], *c["pad"][1::2]])
    return c.op("Pad", c["self"], pads, c.cast(c.given["value"] or 0), axes)


# New tensors.


@_translates("arange")
def _arange(c: Call) -> Any:
    bounds = (c.given.get("start", 0), c.given["end"], c.given.get("step", 1))
    return c.op("Range", *map(c.cast, bounds))


@_translates("ones", "zeros", "full", "new_ones", "new_zeros", "new_full")
def _filled(c: Call) -> Any:
    fill = c.given.get("fill_value", int("ones" in op_name(c.node)))
    return c.op("Expand", c.cast(fill), c.shape(c["size"]))


# Products and reductions.

REDUCTIONS = {"sum": "ReduceSum", "mean": "ReduceMean", "amax": "ReduceMax", "amin": "ReduceMin"}


@_translates("matmul", "bmm", "mm")
def _matmul(c: Call) -> Any:
    return c.op("MatMul", *(c[name] for name in c.given))


@_translates("conv2d")
def _convolution(c: Call) -> Any:
    if isinstance(c["padding"], str) or len(dims(c.node)) != 4:
        return None
    stride, padding, dilation = (
        (list(c[name]) * 2)[:2] for name in ("stride", "padding", "dilation")
    )
    inputs = c["input"], c["weight"], c["bias"]
    return c.op(
        "Conv", *inputs, strides=stride, pads=padding * 2, dilations=dilation, group=c["groups"]
    )


@_translates("batch_norm")
def _batch_norm(c: Call) -> Any:
    parts = [c[name] for name in ("input", "weight", "bias", "running_mean", "running_var")]
    if c["training"] or any(part is None for part in parts):
        return None
    return c.op("BatchNormalization", *parts, epsilon=float(c["eps"]))


@_translates(*REDUCTIONS)
def _reduce(c: Call) -> Any:
    axes, keep = np.array(c.given.get("dim") or [], np.int64), int(c.given.get("keepdim", 0))
    return c.op(REDUCTIONS[op_name(c.node)], *c.operands("self"), axes, keepdims=keep)


@_translates("argmax")
def _argmax(c: Call) -> Any:
    if c["dim"] is None:
        return None
    return c.op("ArgMax", c["self"], axis=c["dim"], keepdims=int(c["keepdim"]))


@_translates("cumsum")
def _cumsum(c: Call) -> Any:
    return c.op("CumSum", *c.operands("self"), c["dim"])


@_translates("softmax")
def _softmax(c: Call) -> Any:
    return c.op("Softmax", *c.operands("self"), axis=c["dim"])


@_translates("topk")
def _topk(c: Call) -> Any:
    return c.ops(2, "TopK", c["self"], c.shape([c["k"]]), axis=c["dim"], largest=int(c["largest"]))


@_translates("sort")
def _sort(c: Call) -> Any:
    count = c.sizes(c.axis(), c.axis() + 1)
    return c.ops(2, "TopK", c["self"], count, axis=c["dim"], largest=int(c["descending"]))


@_translates("histc")
def _histogram(c: Call) -> Any:
    """Of whole numbers, one to a bin: how a mixture counts each expert's rows."""
    if (c["min"], c["max"]) != (0, c["bins"] - 1):
        return None
    numbers = c.op("Reshape", *c.operands("self"), [-1, 1])
    hits = c.op("Equal", numbers, torch.arange(c["bins"], dtype=c.dtype).numpy())
    return c.op("ReduceSum", c.op("CastLike", hits, numbers), [0], keepdims=0)


@_translates("rms_norm")
def _rms_norm(c: Call) -> Any:
    shape, epsilon = c["normalized_shape"], c["eps"] or torch.finfo(c.dtype).eps
    scale = np.ones(shape, np.float32) if c["weight"] is None else c["weight"]
    return c.op("RMSNormalization", c["input"], scale, axis=-len(shape), epsilon=float(epsilon))


@_translates("layer_norm")
def _layer_norm(c: Call) -> Any:
    shape = c["normalized_shape"]
    if not all(isinstance(size, int) for size in shape):
        return None
    scale = torch.ones(shape, dtype=c.dtype).numpy() if c["weight"] is None else c["weight"]
    inputs = c["input"], scale, c["bias"]
    return c.op("LayerNormalization", *inputs, axis=-len(shape), epsilon=float(c["eps"]))
