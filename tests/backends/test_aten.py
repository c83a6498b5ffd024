"""Each translation of an ATen op against torch, at a shape other than the traced one."""

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from depthc.backends.onnx import pieces
from depthc.backends.onnx.aten import TRANSLATIONS
from depthc.backends.onnx.scope import CONTRIB, IR_VERSION, OPSET, Scope
from depthc.compiler.cutting import cut
from depthc.compiler.graphs import op_name, results
from depthc.compiler.tracing import trace


def elementwise(x, n):
    positive = x.abs() + 1
    return [
        *(f(x) for f in (torch.ceil, torch.cos, torch.erf, torch.exp, torch.neg, torch.sigmoid)),
        *(f(x) for f in (torch.sign, torch.sin, torch.tanh, torch.relu, F.silu, F.gelu)),
        *(F.gelu(x, approximate="tanh"), positive.log(), positive.sqrt(), positive.rsqrt()),
        *(x.floor(), x.argmax(-1), x.argmax(1, keepdim=True)),
        *(n.abs(), n.neg(), n.sign(), n.cos(), x**3, 2**x, n**2),
        *(x + n, n - 1, 1 - x, n * 0.5, n / 2, x / x.shape[1], n + x.shape[0] * 2 - 1),
        *(x.clamp(-0.5, 0.5), n.clamp(min=1), x.clamp(max=x * 2), n.clamp(max=0.5)),
        *(x.long(), n.bool(), n.type_as(x), torch.where(n > 0, x, n), torch.where(x > 0, 1.0, x)),
        x.masked_fill(n == 1, torch.finfo().min),
    ]


def logic(x, n):
    a, b = x > 0, n <= 0.5
    return [
        *(x < n, n >= x.shape[1] - 4, n != 0, a == b, a > b, a & b, a | b, ~a),
        *(
            torch.bitwise_and(a, b),
            torch.bitwise_or(a, b),
            torch.ops.aten._to_copy(a, dtype=x.dtype),
        ),
    ]


def shapes(x, n):
    rows, length, _ = x.shape
    first, places = torch.arange(rows)[:, None], torch.arange(length - 1, -1, -2)
    return [
        *(x.reshape(rows, -1, 3), x.view(-1, length * 2), x.flatten(0, 1), x.flatten(-2)),
        *(x.unflatten(-1, (2, -1)), x.unflatten(1, (1, length)), x.transpose(-1, 0)),
        *(x.permute(2, -3, 1), x.unsqueeze(-2), x[..., :1].squeeze(-1), x.squeeze(2)),
        *(
            x[:, :1].expand(2, -1, length, -1),
            x.repeat(1, rows, 2),
            x[:, 1:],
            x[:, : length - 1 : 2],
        ),
        *(x[:, -1], x.select(1, length - 2), x.index_select(1, places), x[first, places]),
        *(F.embedding(n.abs(), x[0]), x.gather(-1, n.abs()[..., :2]), torch.cat([x, n], -2)),
        *(*x.chunk(4, -1), *x.split(4, 2), *x.split([1, 5], -1), *x.unbind(-1)),
        *(F.pad(x, (1, 0, 2, 3), value=7), F.pad(n, (0, 0, 1, 1))),
        *(torch.ones(rows, 2), torch.zeros(length), torch.full((rows,), 2), x.new_ones(())),
        *(x[:, : length // 2], x[:, (2 - length) // 2 :], x[:, -length % 3 :]),
        *(x[:, : torch.sym_min(length, 4)], x[:, : torch.sym_max(rows, 3)]),
        x + n[0, 0, 0].item(),
        *(n.new_zeros(rows), x.new_full((length,), 3)),
    ]


def reductions(x, n):
    return [
        *(
            x @ x.transpose(1, 2),
            torch.bmm(x, x.transpose(1, 2)),
            torch.mm(x[0], x[0].transpose(0, 1)),
        ),
        *(x.sum(), (x > 0).sum(1), x.mean((0, -1), keepdim=True), x.amax(1), n.amin(-1, True)),
        *((n > 0).cumsum(1), x.softmax(1), *x.topk(2), *x.topk(1, 1, largest=False)),
        F.layer_norm(x, (6,), eps=0.1),
        *(F.rms_norm(x, (6,), eps=0.1), *x.sort(1), (x > 0).float().histc(3, 0, 2)),
    ]


def pictures(x, n):
    maps, scale = x.transpose(1, 2).unsqueeze(3).repeat(1, 1, 1, 4), x[0, 0].abs() + 1
    kernel = x[:2, :3].transpose(1, 2).unsqueeze(3)
    return [
        F.conv2d(maps, kernel, x[0, 0, :2], stride=(2, 1), padding=1),
        F.conv2d(maps, kernel[:, :3], dilation=[1, 2], groups=2),
        F.batch_norm(maps, x[0, 1], scale, x[0, 2], x[0, 3], eps=0.1),
        scale.reciprocal(),
    ]


def declined(x, n):
    """Cases that go through torch's exporter."""
    return [
        torch.add(x, n, alpha=2),
        x.repeat(2, 1, 1, x.shape[0]),
        *x.max(1),
        x.roll(1, 1),
    ]


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        torch._check(inputs[0].shape[0] == inputs[1].shape[0])
        torch._check(inputs[0].shape[1] == inputs[1].shape[1])
        return tuple(self.function(*inputs))


def inputs(rows, length):
    generator = torch.Generator().manual_seed(length)
    shape = (rows, length, 6)
    return torch.randn(shape, generator=generator), torch.randint(-2, 3, shape, generator=generator)


def piece_of(function):
    traced = trace(Function(function), inputs(2, 8), [[1], [1]])
    return cut(traced, dict(zip(traced.inputs, "xn", strict=True)), results(traced.graph))


GROUPS = [elementwise, logic, shapes, reductions, pictures]


@pytest.mark.parametrize("function", [*GROUPS, declined])
def test_translations_equal_torch(function):
    scope = Scope()
    given = {"x": ir.val("x", ir.DataType.FLOAT, [None] * 3), "n": ir.val("n", ir.DataType.INT64)}
    scope.graph.inputs.extend(given.values())
    lowering = pieces.PieceLowering(packed=False, quantize=None)
    outputs = lowering.call(scope, piece_of(function), given.get, "test")
    scope.graph.outputs.extend(scope.op("Identity", output) for output in outputs)
    scope.graph.opset_imports.update({"": OPSET, CONTRIB: 1})
    model = ir.to_proto(ir.Model(scope.graph, ir_version=IR_VERSION))
    x, n = inputs(3, 5)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    found = session.run(None, {"x": x.numpy(), "n": n.numpy()})
    for index, (ours, theirs) in enumerate(zip(found, function(x, n), strict=True)):
        np.testing.assert_allclose(
            ours, theirs.numpy(), 1e-5, 1e-5, err_msg=str(index), strict=True
        )


def test_every_translation_is_tried_above():
    tried = {op_name(node) for function in GROUPS for node in piece_of(function).graph.nodes}
    assert set(TRANSLATIONS) <= tried
