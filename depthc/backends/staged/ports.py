"""The type and the shape of everything that a stage can read, and the schedule that lists them."""

from __future__ import annotations

import string
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import fx

from depthc.backends.staged.gates import gate_width
from depthc.backends.staged.pieces import Pieces
from depthc.backends.staged.plan import Part, Plan, cached_blocks
from depthc.backends.staged.shapes import Shapes
from depthc.compiler import ops
from depthc.compiler.decoder import CachedBlock
from depthc.compiler.graphs import dims, op_name, placeholders, results, value
from depthc.runtime.staged import schedule as names
from depthc.runtime.staged.schedule import Port, Schedule, Stage

# TensorRT 8.5 has no wider integers, and no doubles.
_BOUND_AS = {torch.float16: "float16", torch.bool: "bool"}


def bound_as(dtype: torch.dtype) -> str:
    return _BOUND_AS.get(dtype, "float32" if dtype.is_floating_point else "int32")


class Ports:
    def __init__(self, pieces: Pieces, shapes: Shapes) -> None:
        self.pieces, program = pieces, pieces.program
        self.sizes = {"batch": shapes.batches(program)}
        self._symbols: dict[Any, Any] = {}  # The name of each size that varies.
        self._types: dict[str, tuple[torch.dtype, list[Any]]] = {}
        for axis in (axis for spec in program.signature.inputs for axis in spec.axes if axis.name):
            most = axis.high or shapes.length
            self.sizes[axis.name or ""] = [axis.low, max(axis.low, min(shapes.length, most)), most]
        inputs = placeholders(pieces.embedding.graph)
        (self._of_tokens if program.origin.generates else self._of_rows)(inputs)
        rows, self._streams = self.sizes[self._symbols[dims(inputs[0])[0]]], []
        self._types.update((rows, (torch.int32, [rows])) for rows in (names.ROWS, names.ACTIVE))
        self._add((names.INPUT.format(n), node) for n, node in enumerate(inputs))
        leads = [
            (pieces.embedding, pieces.embedded),
            *((b.piece, b.row_axes) for b in program.bridges),
        ]
        for piece, sides in leads:
            self._add(zip([names.HIDDEN, *sides], results(piece.graph), strict=True))
            self._streams.append(dict(self._types))
        if program.routes_tokens:
            length = self._types[names.HIDDEN][1][1]
            rows = [a * b for a, b in zip(rows, self.sizes.get(length, [length] * 3), strict=True)]
        self.sizes[names.ROWS] = self.sizes[names.ACTIVE] = [1, *rows[1:]]

    def _add(self, made: Iterable[tuple[str, fx.Node]]) -> None:
        for name, node in made:
            dtype = self.pieces.stream if name == names.HIDDEN else value(node).dtype
            self._types[name] = dtype, list(map(self._size, dims(node)))

    def dtype(self, name: str) -> torch.dtype:
        """Within a stage."""
        kind = name.rstrip(string.digits) + "{}"
        known = {names.PAST: self.pieces.narrow, names.EARLIER: torch.float32}
        return known.get(kind) or self._types[name][0]

    def port(self, name: str, visits: Sequence[CachedBlock], stack: int = 0) -> Port:
        kind, shape = name.rstrip(string.digits), list[Any]()
        if kind + "{}" == names.PAST:
            shape = ["past", "batch", *self.slot(visits[int(name[len(kind) :])]).shape]
        elif kind + "{}" == names.EARLIER:
            shape = list(map(self._size, dims(results(self.pieces.program.head.piece.graph)[0])))
        return Port(bound_as(self.dtype(name)), shape or self._streams[stack][name][1])

    def slot(self, block: CachedBlock) -> Port:
        return Port(
            bound_as(self.pieces.narrow), [2, block.attention.key_heads, block.attention.size]
        )

    def stage(
        self, number: int, part: Part, inputs: Iterable[str], outputs: Iterable[str]
    ) -> Stage:
        visits, reads, start = cached_blocks(part.body), {}, 0
        for place, op in part.readers:
            width = gate_width(op.gate) if isinstance(op, ops.Control) else 0
            reads[str(place)], start = [start, start + width], start + width
        ports = {name: self.port(name, visits, part.stack) for name in inputs}
        return Stage(f"stage-{number}.onnx", ports, list(outputs), reads, len(visits))

    def schedule(self, plan: Plan, stages: list[Stage], precision: str) -> Schedule:
        """The last of the stages is the probe."""
        slots = list(map(self.slot, every_visit(plan))) if plan.program.origin.generates else None
        return Schedule(
            stages,
            plan.steps,
            self.sizes,
            precision,
            slots,
            self._tables(),
            len(stages) - 1,
            routes_tokens=plan.program.routes_tokens,
        )

    def _tables(self) -> dict[str, int]:
        found = {}
        for number, given in enumerate(placeholders(self.pieces.embedding.graph)):
            for lookup in (user for user in given.users if op_name(user) == "embedding"):
                found[names.INPUT.format(number)] = dims(lookup.all_input_nodes[0])[0]
        return found

    def _of_rows(self, inputs: Sequence[fx.Node]) -> None:
        for spec, node in zip(self.pieces.program.signature.inputs, inputs, strict=True):
            self._symbols.update(
                zip(dims(node), ["batch", *(axis.name for axis in spec.axes)], strict=True)
            )

    def _of_tokens(self, inputs: Sequence[fx.Node]) -> None:
        """Engines are tuned for a step of decoding, with the usual length behind it."""
        sizes, (_, usual, most) = self.sizes, self.sizes["length"]
        sizes["length"] = sizes["columns"] = [1, 1, most]
        sizes["past"] = [1, usual, most + 1]
        sizes["tokens"] = [
            rows * n for rows, n in zip(sizes["batch"], sizes["length"], strict=True)
        ]
        self._symbols = dict(zip(dims(inputs[0]), ["tokens", 1], strict=True))
        controls = sum(isinstance(op, ops.Control) for op in self.pieces.program.body)
        shapes: dict[str, list[Any]] = {
            names.POSITIONS: ["batch", "length"],
            names.GRID: ["batch", "length"],
            names.PAST_POSITIONS: ["batch", "past"],
            names.KEPT: ["batch", "columns"],
            names.AMONG_ROWS: ["tokens"],
            names.GIVEN_ROUTE: ["batch", controls],
        }
        self._types.update((name, (torch.int32, shape)) for name, shape in shapes.items())
        self._types[names.MASK] = torch.bool, ["batch", "length"]

    def _size(self, size: Any) -> Any:
        """A number, or a name in `sizes`. A formula gets a name of its own."""
        if isinstance(size, int) or size in self._symbols:
            return size if isinstance(size, int) else self._symbols[size]
        known = {
            s: self.sizes.get(n, [n] * 3)
            for s, n in self._symbols.items()
            if not isinstance(s, int)
        }
        name = self._symbols[size] = f"size_{len(self.sizes)}"
        self.sizes[name] = [
            int(size.xreplace({s: n[i] for s, n in known.items()})) for i in range(3)
        ]
        return name


def every_visit(plan: Plan) -> list[CachedBlock]:
    """One for each slot of the cache."""
    spans = ((plan.parts[s.stage].body, s.cap) for s in plan.steps if s.stage is not None)
    return [block for body, turns in spans for block in cached_blocks(body) * turns]
