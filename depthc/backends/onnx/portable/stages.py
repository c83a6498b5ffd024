"""Writes a staged artifact: a graph for each stage, the single graph, and one file of weights."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass

from depthc.backends.onnx.fuse import PLAIN_PRODUCTS
from depthc.backends.onnx.pieces import PieceLowering
from depthc.backends.onnx.portable import legal
from depthc.backends.onnx.portable.aten import portable_translations
from depthc.backends.onnx.portable.maker import OnnxMaker
from depthc.backends.onnx.portable.quantize import quantize_in_pairs, quantize_weights
from depthc.backends.onnx.portable.single import Single
from depthc.backends.onnx.scope import Scope
from depthc.backends.staged.pieces import Pieces
from depthc.backends.staged.plan import Part, Plan, cached_blocks
from depthc.backends.staged.ports import Ports, every_visit
from depthc.backends.staged.shapes import Shapes
from depthc.compiler.program import Program
from depthc.runtime.manifest import MODEL_FILE, WEIGHTS_FILE
from depthc.runtime.staged import schedule as names
from depthc.runtime.staged.schedule import Port, Schedule, Stage

JETSON = "jetson-xavier-nx"

_ONE_ROW = {"batch", "tokens"}
_ONE_TOKEN = _ONE_ROW | {"length", "columns"}
_MOST_INLINE_BYTES = 1024  # Sizes and axes must be in the graph, where a parser folds them.


def write_stages(
    program: Program, folder: Path, target: str, precision: str, shapes: Shapes
) -> Schedule:
    plan, pieces = Plan(program), Pieces(program, precision)
    ports, graphs = Ports(pieces, shapes), _Graphs(target, precision, program.origin.generates)
    stages = []
    for number, part in enumerate(plan.parts):
        port = functools.partial(ports.port, visits=cached_blocks(part.body), stack=part.stack)
        model = graphs.add(ports, port, lambda maker: pieces.writer(maker).stage(part))  # noqa: B023
        stages.append(ports.stage(number, part, *_names(model)))
    probe = graphs.add(
        ports,
        functools.partial(ports.port, visits=()),
        lambda maker: {names.SCORES: maker.cast(maker.input(names.ROWS), torch.float32)},
    )
    stages.append(ports.stage(len(stages), Part(), *_names(probe)))
    schedule = ports.schedule(plan, stages, precision)
    # In a branch, TensorRT builds neither a number of tokens that varies nor int8 weights alone.
    if not (program.routes_tokens or (program.origin.generates and precision == "int8")):
        single = _single(plan, ports, graphs)
        schedule = replace(schedule, stages=[*stages, single], single=len(stages))
    graphs.save(folder, [stage.file for stage in schedule.stages])
    schedule.write(folder)
    return schedule


def _single(plan: Plan, ports: Ports, graphs: _Graphs) -> Stage:
    program, pieces, visits = plan.program, ports.pieces, every_visit(plan)

    def of_one(name: str) -> Port:
        port, ones = ports.port(name, visits), _ONE_TOKEN if program.origin.generates else _ONE_ROW
        return replace(port, shape=[1 if size in ones else size for size in port.shape])

    inputs, outputs = _names(graphs.add(ports, of_one, lambda maker: Single(pieces, maker).write()))
    return Stage(MODEL_FILE, {name: of_one(name) for name in inputs}, outputs, {}, len(visits))


class _Graphs:
    def __init__(self, target: str, precision: str, generates: bool) -> None:
        quantize = quantize_weights if generates else quantize_in_pairs
        self.target, self.models, self.oldest = target, list[ir.Model](), target == JETSON
        self.lowering = PieceLowering(
            packed=False,
            quantize=quantize if precision == "int8" else None,
            fusions=PLAIN_PRODUCTS,
            translations=portable_translations(has_layer_norm=not self.oldest),
        )

    def add(
        self,
        ports: Ports,
        port: Callable[[str], Port],
        write: Callable[[OnnxMaker], Mapping[str, ir.Value]],
    ) -> ir.Model:
        scope = Scope()
        maker = OnnxMaker(scope, self.lowering, lambda name: (ports.dtype(name), port(name)))
        for name, result in write(maker).items():
            maker.output(name, result)
        legal.to_opset_17(scope)
        scope.graph.opset_imports[""] = legal.OPSET
        scope.graph.sort()  # An input that a branch asked for is cast in the outer graph.
        model = ir.Model(scope.graph, ir_version=legal.IR_VERSION, producer_name="depthc")
        RemoveUnusedNodesPass()(model)
        for unread in [given for given in model.graph.inputs if not given.uses()]:
            model.graph.inputs.remove(unread)
        legal.check(model, self.target, self.oldest)
        self.models.append(model)
        return model

    def save(self, folder: Path, files: Sequence[str]) -> None:
        """Every graph that reads a weight points at the one copy of it."""
        readers: dict[int, list[ir.Value]] = {}
        for weight in (w for model in self.models for w in model.graph.initializers.values()):
            if weight.const_value and weight.const_value.nbytes > _MOST_INLINE_BYTES:
                readers.setdefault(weight.meta.get("source", id(weight)), []).append(weight)
        tensors: Any = [weights[0].const_value for weights in readers.values()]
        stored = ir.external_data.convert_tensors_to_external(tensors, folder, WEIGHTS_FILE)
        for weights, tensor in zip(readers.values(), stored, strict=True):
            for weight in weights:
                weight.const_value = tensor
        for model, file in zip(self.models, files, strict=True):
            ir.save(model, folder / file)


def _names(model: ir.Model) -> tuple[list[str], list[str]]:
    outputs = [str(v.name).removesuffix(names.RESULT_SUFFIX) for v in model.graph.outputs]
    return [str(given.name) for given in model.graph.inputs], outputs
