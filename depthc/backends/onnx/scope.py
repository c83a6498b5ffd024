"""Builds an ONNX graph: single ops, copies of other graphs, If and Loop."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.tensor_adapters import TorchTensor, from_torch_dtype
from torch import Tensor

OPSET = 23  # The first with Attention, which is ONNX Runtime's fastest on a CPU.
IR_VERSION = 11
CONTRIB = "com.microsoft"

Branch = Callable[["Scope"], Sequence[ir.Value]]


class Scope:
    """One graph: the model's, a branch or a loop's body. It can read its enclosing scopes.

    Constants all live in the outermost graph, where ONNX Runtime packs each weight once however
    many branches read it.
    """

    def __init__(self, parent: Scope | None = None) -> None:
        self.root: Scope = parent.root if parent else self
        self._numbers: itertools.count[int] = parent._numbers if parent else itertools.count()
        self._constants: dict[Hashable, ir.Value] = parent._constants if parent else {}
        self._prefix: str = parent._prefix if parent else ""
        self.graph = ir.Graph([], [], nodes=[], name=self._name("graph"))

    def labelled(self, label: str) -> Scope:
        """This graph, with the label on the names of new nodes, where a profiler shows it."""
        view = copy.copy(self)
        view._prefix = f"{label}/"
        return view

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """Add a node with one output. An input that is not a value becomes a constant."""
        return self.ops(1, op_type, *inputs, **attributes)[0]

    def ops(
        self, count: int, op_type: str, *inputs: Any, domain: str = "", **attributes: Any
    ) -> list[ir.Value]:
        """Add a node with `count` outputs."""
        outputs = [ir.Value(name=self._name("v")) for _ in range(count)]
        values = [None if item is None else self.value(item) for item in inputs]
        while values and values[-1] is None:  # ONNX Runtime can crash on a trailing blank input.
            values.pop()
        name = self._name(self._prefix + op_type)
        node = ir.node(op_type, values, attributes, domain=domain, outputs=outputs, name=name)
        self.graph.append(node)
        return outputs

    def value(self, data: Any) -> ir.Value:
        if isinstance(data, ir.Value):
            return data
        if isinstance(data, Tensor):
            # Lazy, so that transposed copies of the weights exist one at a time, while saving.
            lazy = ir.LazyTensor(
                lambda: TorchTensor(data.detach().contiguous()),
                from_torch_dtype(data.dtype),
                ir.Shape(data.shape),
            )
            weight = self._initializer(id(data), lazy)
            weight.meta["source"] = id(data)  # Tells that two graphs hold the same one.
            return weight
        array = np.asarray(data)
        return self._initializer((array.dtype, array.shape, array.tobytes()), ir.tensor(array))

    def optional_input(self, name: str, default: np.ndarray, shape: list[Any]) -> ir.Value:
        tensor = ir.tensor(default)
        value = ir.val(name, tensor.dtype, shape)
        value.const_value = tensor
        self.graph.inputs.append(value)
        self.graph.register_initializer(value)
        return value

    def output(self, name: str, value: ir.Value, dtype: ir.DataType, shape: list[Any]) -> None:
        value.name, value.type, value.shape = name, ir.TensorType(dtype), ir.Shape(shape)
        self.graph.outputs.append(value)

    def stamp(self, template: ir.Graph, arguments: Sequence[Any]) -> list[ir.Value]:
        """Add a copy of another graph's nodes, and give its outputs."""
        graph = template.clone()
        outputs = list(graph.outputs)
        graph.outputs.clear()
        bound = dict(zip(graph.inputs, map(self.value, arguments), strict=True))
        for name, constant in graph.initializers.items():
            bound[constant] = self._initializer((id(template), name), constant.const_value)
        for old, new in bound.items():
            old.replace_all_uses_with(new)
        for node in ir.traversal.RecursiveGraphIterator(graph):
            node.name = self._name(self._prefix + node.op_type)
            node.metadata_props.clear()  # The exporter's stack traces.
            for output in node.outputs:
                # ONNX Runtime reuses buffers between sizes of one name, which may differ here.
                output.name, output.shape = self._name("v"), None
        nodes = list(graph)
        graph.remove(nodes)
        self.graph.extend(nodes)
        return [bound.get(output, output) for output in outputs]

    def if_(self, condition: ir.Value, then: Branch, otherwise: Branch) -> list[ir.Value]:
        yes, no = (Scope(self)._close(branch) for branch in (then, otherwise))
        return self.ops(len(yes.outputs), "If", condition, then_branch=yes, else_branch=no)

    def loop(
        self,
        cap: int,
        carried: Sequence[tuple[ir.Value, ir.DataType]],
        turn: Callable[..., Sequence[ir.Value]],
        starts_if: Any = True,
    ) -> list[ir.Value]:
        """`turn(scope, turn number, *carried)` gives whether to go on, then the carried values."""
        body = Scope(self)
        number = ir.val(self._name("turn"), ir.DataType.INT64, [])
        going = ir.val(self._name("going"), ir.DataType.BOOL, [])
        values = [ir.val(self._name("carried"), dtype) for _, dtype in carried]
        body.graph.inputs.extend([number, going, *values])
        graph = body._close(lambda scope: turn(scope, number, *values))
        starts = (start for start, _ in carried)
        return self.ops(len(carried), "Loop", cap, starts_if, *starts, body=graph)

    def _close(self, build: Branch) -> ir.Graph:
        for result in build(self):
            # A subgraph may only give values of its own making, each once.
            made_here = result.producer() is not None and result.graph is self.graph
            fresh = made_here and not result.is_graph_output()
            self.graph.outputs.append(result if fresh else self.op("Identity", result))
        return self.graph

    def _initializer(self, key: Hashable, tensor: Any) -> ir.Value:
        if key not in self._constants:
            value = ir.val(self._name("c"), tensor.dtype, tensor.shape, const_value=tensor)
            self.root.graph.register_initializer(value)
            self._constants[key] = value
        return self._constants[key]

    def _name(self, stem: str) -> str:
        return f"{stem}_{next(self._numbers)}"
