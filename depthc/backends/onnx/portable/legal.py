"""Takes a graph down to opset 17, and checks it against what TensorRT 8.5 reads."""

from __future__ import annotations

import re

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from depthc.backends.onnx.scope import Scope
from depthc.errors import BackendError

OPSET, IR_VERSION = 17, 8

# From docs/operators.md of onnx-tensorrt 8.5, less the ops whose output's size depends on values.
_FLOATS_ONLY = """Acos Acosh ArgMax ArgMin Asin Asinh Atan Atanh BatchNormalization Ceil Celu Clip
    Conv ConvTranspose Cos Cosh CumSum Dropout Einsum Elu Erf Exp Floor Gemm GlobalAveragePool
    GlobalLpPool GlobalMaxPool GridSample GRU HardSigmoid HardSwish InstanceNormalization LeakyRelu
    Log LogSoftmax LpNormalization LpPool LRN LSTM MatMul MaxPool MeanVarianceNormalization Pow
    PRelu QuantizeLinear Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax
    ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Resize RNN RoiAlign Round Selu
    Sigmoid Sin Sinh Softmax Softplus Softsign Sqrt Tan Tanh ThresholdedRelu TopK"""
_OTHERS = """Abs Add And AveragePool Cast Concat Constant ConstantOfShape DepthToSpace
    DequantizeLinear Div Equal Expand EyeLike Flatten Gather GatherElements GatherND Greater
    GreaterOrEqual Identity If IsNaN Less LessOrEqual Loop Max Mean Min Mod Mul Neg Not OneHot Or
    Pad Range Reshape ScatterElements ScatterND Shape Shrink Sign Size Slice SpaceToDepth Split
    Squeeze Sub Sum Tile Transpose Trilu Unsqueeze Where Xor"""
_CONSTANT_INPUTS = {"TopK": 1, "CumSum": 1, "Slice": 3, "Squeeze": 1, "Unsqueeze": 1}
_LATER_ATTRIBUTES = {"saturate": 1, "antialias": 0, "keep_aspect_ratio_policy": "stretch"}
_TYPES = {"FLOAT", "FLOAT16", "INT8", "INT32", "INT64", "BOOL"}


def to_opset_17(scope: Scope) -> None:
    for node in list(ir.traversal.RecursiveGraphIterator(scope.graph)):
        takes_axes = node.op_type.startswith("Reduce") and node.op_type != "ReduceSum"
        if takes_axes and len(node.inputs) > 1 and (axes := _constant(node.inputs[1])) is not None:
            node.resize_inputs(1)
            node.attributes.pop("noop_with_empty_axes", None)
            if axes.size:
                node.attributes.add(ir.AttrInt64s("axes", axes.ravel().tolist()))
        elif node.op_type == "Shape" and node.attributes:
            _slice_the_shape(scope, node)
        for name, idle in _LATER_ATTRIBUTES.items():
            if name in node.attributes and node.attributes[name].value == idle:
                del node.attributes[name]


def check(model: ir.Model, target: str, oldest: bool) -> None:
    """Later versions of TensorRT have LayerNormalization, and more types for each op."""
    model = ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(
        model.clone()
    ).model
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        if problem := _problem(node, oldest):
            label = (
                re.sub(r"(\d+)", r" \1", (node.name or "").rpartition("/")[0]) or "the control flow"
            )
            raise BackendError(
                f"In {label}: the target {target} has no {problem}. Use another target."
            )


def _problem(node: ir.Node, oldest: bool) -> str | None:
    name, floats = node.op_type, _FLOATS_ONLY.split()
    if node.domain or name not in [
        *floats,
        *_OTHERS.split(),
        *["LayerNormalization"] * (not oldest),
    ]:
        return name
    schema = onnx.defs.get_schema(name, OPSET)
    if len(node.inputs) > schema.max_input or not set(node.attributes) <= set(schema.attributes):
        return f"{name} of an opset after {OPSET}"
    dtypes = [v.dtype for v in (*node.inputs, *node.outputs) if v is not None and v.dtype]
    for dtype in (dtype for dtype in dtypes if dtype.name not in _TYPES):
        return f"{name} in {dtype.name}"
    if oldest and name in floats and dtypes and not dtypes[0].is_floating_point():
        return f"{name} in {dtypes[0].name}"
    fixed = node.inputs[_CONSTANT_INPUTS.get(name, len(node.inputs)) :][:1]
    return (
        f"{name} with a computed size or axis"
        if oldest and fixed and _constant(fixed[0]) is None
        else None
    )


def _slice_the_shape(scope: Scope, shape: ir.Node) -> None:
    """Old parsers ignore Shape's start and end."""
    bounds = [
        shape.attributes.get_int(n, d) for n, d in (("start", 0), ("end", np.iinfo(np.int32).max))
    ]
    shape.attributes.clear()
    (whole,) = shape.outputs
    part = ir.node("Slice", [None, *(scope.value([n]) for n in bounds)], name=f"{shape.name}_part")
    part.outputs[0].name = f"{whole.name}_part"
    whole.replace_all_uses_with(part.outputs[0], replace_graph_outputs=True)
    part.replace_input_with(0, whole)
    shape.append(part)


def _constant(value: ir.Value | None) -> np.ndarray | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()
