"""Stages on torch: on a GPU, each is a CUDA graph for every shape that it meets."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from depthc.backends.constants import Constants
from depthc.backends.staged.pieces import Pieces
from depthc.backends.staged.plan import Plan
from depthc.backends.staged.ports import Ports
from depthc.backends.staged.replay import Replayer
from depthc.backends.staged.shapes import Shapes
from depthc.compiler.graphs import constant_nodes
from depthc.compiler.piece import Piece
from depthc.compiler.program import Program
from depthc.runtime.staged import schedule as names
from depthc.runtime.staged.dispatcher import Dispatcher
from depthc.runtime.staged.schedule import Port, Stage


def staged_on_torch(program: Program, precision: str, shapes: Shapes, device: str) -> Dispatcher:
    stages = TorchStages(Plan(program), Pieces(program, precision), shapes, torch.device(device))
    schedule = stages.ports.schedule(stages.plan, stages.described(), precision)
    return Dispatcher(stages, schedule, program.signature)


class TorchStages:
    rounds_sizes = True

    def __init__(self, plan: Plan, pieces: Pieces, shapes: Shapes, device: torch.device) -> None:
        self.plan, self.pieces, self.device = plan, pieces, device
        self.ports = Ports(pieces, shapes)
        self.name = f"torch {torch.__version__} on "
        self.name += torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
        self.replayer = Replayer(device)
        self._constants, self._weights = Constants(), dict[int, nn.Parameter]()
        self.placed = functools.cache(self._place)

    def described(self) -> list[Stage]:
        stages = []
        for number, part in enumerate(self.plan.parts):
            outputs = self.pieces.writer(lister := _Lister(self.ports)).stage(part)
            stages.append(self.ports.stage(number, part, lister.inputs, outputs))
        return [*stages, Stage("", {names.ROWS: Port("int32", [names.ROWS])}, [names.SCORES], {})]

    def prepare(self, numbers: Sequence[int]) -> None:
        """Graphs are captured as their shapes come."""

    def run(self, number: int, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        return self.replayer.run(number, inputs, self._compute)

    def fetch(self, tensor: Any) -> np.ndarray:
        return self.replayer.fetch(tensor)

    def zeros(self, shape: Sequence[int], dtype: str) -> Any:
        return torch.zeros(*shape, dtype=getattr(torch, dtype), device=self.device)

    @torch.no_grad()
    def _compute(self, number: int, inputs: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        maker = _Maker(self, inputs)
        if number == len(self.plan.parts):
            return {names.SCORES: maker.here(inputs[names.ROWS]).float()}
        return self.pieces.writer(maker).stage(self.plan.parts[number])

    def _place(self, piece: Piece) -> Piece:
        """On the device, with its work on weights done. The program's own stay where they are."""
        graph, weights = piece.copy_graph(), {}
        constants = constant_nodes(graph)
        for node in [
            n for n in graph.nodes if n in constants and not constants.issuperset(n.users)
        ]:
            found = self._constants.evaluate(node, piece)
            if isinstance(found, Tensor):
                own = nn.Parameter(found.detach(), requires_grad=False)
                weights[node.name] = self._weights.setdefault(id(found), own)
        for node in [node for node in graph.nodes if node.name in weights]:
            with graph.inserting_before(node):
                node.replace_all_uses_with(graph.create_node("get_attr", node.name))
        graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
        return Piece(weights, graph).to(self.device)


class _Maker:
    """An input from the host is sent to the device only once something reads it."""

    def __init__(self, stages: TorchStages, inputs: Mapping[str, Tensor]) -> None:
        self.stages, self.inputs = stages, inputs
        self.here: Callable[[Tensor], Tensor] = functools.cache(
            lambda tensor: tensor.to(stages.device, non_blocking=True)
        )

    def input(self, name: str) -> Tensor:
        return self.inputs[name]

    def dtype(self, value: Tensor) -> torch.dtype:
        return value.dtype

    def cast(self, value: Tensor, dtype: torch.dtype) -> Tensor:
        return value.to(dtype)

    def call(self, piece: Piece, inputs: Sequence[Tensor], label: str) -> Sequence[Tensor]:
        placed: fx.GraphModule = self.stages.placed(piece)
        return placed(*map(self.here, inputs))

    def take(self, whole: Tensor, rows: Tensor, axis: int) -> Tensor:
        everyone = len(rows) == whole.shape[axis]
        return whole if everyone else self.here(whole).index_select(axis, self.here(rows))

    def put(self, whole: Tensor, rows: Tensor, part: Tensor) -> Tensor:
        return part if len(rows) == len(whole) else whole.index_put_((self.here(rows),), part)

    def mean(self, streams: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(streams)).mean(0)


class _Lister:
    """Follows a stage with types in place of values, to find what it reads."""

    def __init__(self, ports: Ports) -> None:
        self.ports, self.inputs = ports, dict[str, None]()

    def input(self, name: str) -> torch.dtype:
        self.inputs[name] = None
        return self.ports.dtype(name)

    def dtype(self, value: torch.dtype) -> torch.dtype:
        return value

    def cast(self, value: torch.dtype, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def call(self, piece: Piece, inputs: Sequence[Any], label: str) -> Sequence[torch.dtype]:
        return piece.result_types

    def take(self, whole: torch.dtype, rows: Any, axis: int) -> torch.dtype:
        return whole

    def put(self, whole: torch.dtype, rows: Any, part: Any) -> torch.dtype:
        return whole

    def mean(self, streams: Sequence[torch.dtype]) -> torch.dtype:
        return streams[0]
