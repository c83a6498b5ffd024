"""Builds an ONNX graph: single ops, stamped templates, If and Loop."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.tensor_adapters import TorchTensor, from_torch_dtype
from torch import Tensor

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
        self.graph = ir.Graph([], [], nodes=[], name=self._name("graph"))

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """Add a node with one output. An input that is not a value becomes a constant."""
        return self._node(op_type, inputs, attributes, 1)[0]

    def constant(self, data: Any) -> ir.Value:
        if isinstance(data, Tensor):
            # Lazy, so that transposed copies of the weights exist one at a time, while saving.
            lazy = ir.LazyTensor(
                lambda: TorchTensor(data.detach().contiguous()),
                from_torch_dtype(data.dtype),
                ir.Shape(data.shape),
            )
            return self._initializer(id(data), lazy)
        array = np.asarray(data)
        return self._initializer((array.dtype, array.shape, array.tobytes()), ir.tensor(array))

    def stamp(self, template: ir.Graph, arguments: Sequence[Any], label: str) -> list[ir.Value]:
        """Add a copy of a template's nodes, named after `label`, and give its outputs."""
        copy = template.clone()
        outputs = list(copy.outputs)
        copy.outputs.clear()
        bound = dict(zip(copy.inputs, map(self._value, arguments), strict=True))
        for name, constant in copy.initializers.items():
            bound[constant] = self._initializer((id(template), name), constant.const_value)
        for old, new in bound.items():
            old.replace_all_uses_with(new)
        for node in ir.traversal.RecursiveGraphIterator(copy):
            node.name = self._name(f"{label}/{node.op_type}")
            node.metadata_props.clear()  # The exporter's stack traces.
            for output in node.outputs:
                output.name = self._name("v")
                output.metadata_props.clear()
                _forget_size_names(output)
        nodes = list(copy)
        copy.remove(nodes)
        self.graph.extend(nodes)
        return [bound.get(output, output) for output in outputs]

    def if_(self, condition: ir.Value, then: Branch, otherwise: Branch) -> list[ir.Value]:
        graphs = [Scope(self)._close(branch) for branch in (then, otherwise)]
        attributes = {"then_branch": graphs[0], "else_branch": graphs[1]}
        return self._node("If", [condition], attributes, len(graphs[0].outputs))

    def loop(
        self,
        cap: int,
        carried: Sequence[tuple[ir.Value, ir.DataType]],
        turn: Callable[..., Sequence[ir.Value]],
    ) -> list[ir.Value]:
        """`turn(scope, turn number, *carried)` gives whether to go on, then the carried values."""
        body = Scope(self)
        number = ir.val(self._name("turn"), ir.DataType.INT64, [])
        going = ir.val(self._name("going"), ir.DataType.BOOL, [])
        values = [ir.val(self._name("carried"), dtype) for _, dtype in carried]
        body.graph.inputs.extend([number, going, *values])
        graph = body._close(lambda scope: turn(scope, number, *values))
        inputs = [cap, True, *(start for start, _ in carried)]
        return self._node("Loop", inputs, {"body": graph}, len(carried))

    def _close(self, build: Branch) -> ir.Graph:
        for result in build(self):
            # A subgraph may only give values of its own making, each once.
            made_here = result.producer() is not None and result.graph is self.graph
            fresh = made_here and not result.is_graph_output()
            self.graph.outputs.append(result if fresh else self.op("Identity", result))
        return self.graph

    def _node(
        self, op_type: str, inputs: Sequence[Any], attributes: dict[str, Any], count: int
    ) -> list[ir.Value]:
        outputs = [ir.Value(name=self._name("v")) for _ in range(count)]
        values = list(map(self._value, inputs))
        name = self._name(op_type)
        self.graph.append(ir.node(op_type, values, attributes, outputs=outputs, name=name))
        return outputs

    def _value(self, item: Any) -> ir.Value:
        return item if isinstance(item, ir.Value) else self.constant(item)

    def _initializer(self, key: Hashable, tensor: Any) -> ir.Value:
        if key not in self._constants:
            value = ir.val(self._name("c"), tensor.dtype, tensor.shape, const_value=tensor)
            self.root.graph.register_initializer(value)
            self._constants[key] = value
        return self._constants[key]

    def _name(self, stem: str) -> str:
        return f"{stem}_{next(self._numbers)}"


def _forget_size_names(value: ir.Value) -> None:
    """ONNX Runtime reuses buffers between sizes of one name, and two stamps' sizes can differ."""
    if value.shape is not None:
        value.shape = ir.Shape([size if isinstance(size, int) else None for size in value.shape])
