"""From a model and example inputs to a verified Program."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from depthc.compiler import ops
from depthc.compiler.calling import FlatCall
from depthc.compiler.cutting import Section, cut_model
from depthc.compiler.graphs import Dims, all_real, dims, results, symbols
from depthc.compiler.padding import find_padding, with_padded_row
from depthc.compiler.piece import MASK, Piece
from depthc.compiler.precision import in_float32
from depthc.compiler.program import Origin, Program
from depthc.compiler.stacks import Stack, choose_stacks
from depthc.compiler.tracing import Trace, evaluating, trace
from depthc.compiler.verifier import verify
from depthc.errors import CaptureError, DepthcError, summary_of
from depthc.runtime.signature import Axis, InputSpec, Signature


@dataclass(frozen=True)
class Conventions:
    """What a model's library knows about calling it that its graph does not show."""

    options: Mapping[str, Any] = field(default_factory=dict)  # Fixed keyword arguments.
    fills: Mapping[str, int] = field(default_factory=dict)  # Values of inputs that may be left out.
    max_length: int | None = None
    ignored: Sequence[str] = ()  # Inputs that it accepts and does not read.
    free_sides: bool = False  # Whether images come in many sizes.
    pad_id: int | None = None  # For a model that finds a text's end from its ids.
    finish: nn.Module | None = None  # From the outputs and the inputs, by name, to the outputs.


def capture(
    model: nn.Module,
    example_inputs: Mapping[str, Any],
    *,
    stack: str | None = None,
    conventions: Conventions | None = None,
) -> Program:
    """Split a model into blocks. The model is left as it was."""
    conventions = conventions or Conventions()
    example = _as_batch(example_inputs)
    flat = FlatCall(in_float32(model), example, conventions.options, conventions.finish)
    returns, outputs = _call(flat, example)
    traced = _export(flat, example, conventions.free_sides)
    stacks = choose_stacks(traced.graph, stack)
    sections, head = cut_model(traced, stacks)
    stream = dims(sections[0].lead.stream)
    signature = Signature(
        inputs=_input_specs(traced, example, conventions),
        positional=flat.positional,
        ignored=list(conventions.ignored),
        outputs=list(outputs),
        per_token_outputs=_per_token_outputs(stream, head, list(outputs)),
        returns=returns,
        length_input=_length_input(traced, stream, example),
    )

    body, first = _body(stacks, sections), sections[0]
    origin = Origin(",".join(s.name for s in stacks), sum(len(s.blocks) for s in sections), example)
    program = Program(
        origin, ops.Embed(first.lead, first.row_axes, signature), body, ops.Head(head)
    )
    if (padding := find_padding(program, conventions.pad_id)) is not None:
        origin = replace(origin, example=with_padded_row(example, padding, conventions.pad_id))
        embed = ops.Embed(first.lead, first.row_axes, replace(signature, padding=padding))
        program = Program(origin, embed, body, program.head)
    _check_against_model(program, flat)
    return verify(program)


def other_shape(program: Program) -> dict[str, Tensor]:
    """One row of the example, a token shorter where it can be: not the shape that was traced."""
    inputs = {}
    for spec in program.signature.inputs:
        tensor = program.origin.example[spec.name][-1:]
        for index, axis in enumerate(spec.axes, start=1):
            if axis.low < tensor.shape[index]:
                kept = torch.arange(tensor.shape[index])  # A head may look for the last token.
                tensor = tensor.index_select(index, kept[kept != len(kept) // 2])
        inputs[spec.name] = tensor
    return inputs


def _as_batch(example_inputs: Mapping[str, Any]) -> dict[str, Tensor]:
    """The example with at least two rows and two tokens: export would fix a size of one."""
    if not isinstance(example_inputs, Mapping) or not example_inputs:
        raise CaptureError("example_inputs must be a dict from argument names to tensors.")
    example = {}
    for name, given in example_inputs.items():
        try:
            tensor = torch.as_tensor(given).detach().cpu()
        except (TypeError, ValueError, RuntimeError) as error:
            raise CaptureError(f"example_inputs[{name!r}] is not a tensor: {error}.") from error
        if tensor.ndim == 0 or tensor.numel() == 0:
            raise CaptureError(f"example_inputs[{name!r}] has no rows; give at least one.")
        example[name] = tensor.float() if tensor.is_floating_point() else tensor
    sizes = {name: len(tensor) for name, tensor in example.items()}
    if len(set(sizes.values())) > 1:
        raise CaptureError(f"Every example input must have the batch first; found sizes {sizes}.")
    example = {name: torch.cat([tensor[:1], tensor[-1:]]) for name, tensor in example.items()}
    if all(t.shape[1:] == (1,) and not t.is_floating_point() for t in example.values()):
        example = {name: tensor.repeat(1, 4) for name, tensor in example.items()}
    return example


def _call(flat: FlatCall, inputs: Mapping[str, Tensor]) -> tuple[str, dict[str, Tensor]]:
    try:
        with evaluating(flat), torch.no_grad():
            # Copies, because a model may write into its inputs.
            return flat.call({name: tensor.clone() for name, tensor in inputs.items()})
    except DepthcError:
        raise
    except Exception as error:
        shapes = {name: list(tensor.shape) for name, tensor in inputs.items()}
        raise CaptureError(
            f"The model fails on inputs of shapes {shapes} ({summary_of(error)}). "
            "Check example_inputs; the model must take any batch size."
        ) from error


def _export(flat: FlatCall, example: Mapping[str, Tensor], free_sides: bool) -> Trace:
    # A sequence's axes are free unless the model fixes them.
    free_axes = [range(1, t.ndim) if t.ndim <= 3 else (2, 3) * free_sides for t in example.values()]
    try:
        return trace(flat, list(example.values()), free_axes)
    except Exception as error:
        raise CaptureError(
            f"The model does not export with torch.export ({summary_of(error)}). Its forward "
            "must take any batch size, and must not branch on the values in a tensor."
        ) from error


def _input_specs(
    traced: Trace, example: Mapping[str, Tensor], conventions: Conventions
) -> list[InputSpec]:
    names: dict[Any, str] = {}

    def axis(size: Any) -> Axis:
        if isinstance(size, int):
            return Axis(None, size, size)
        bounds = traced.ranges[size]
        limits = [int(bounds.upper)] if bounds.upper.is_Integer else []
        limits += [conventions.max_length] if conventions.max_length else []
        name = names.setdefault(size, f"length_{len(names)}" if names else "length")
        # Export reports 2 as the least of a size on which the model puts no bound.
        return Axis(name, int(bounds.lower) if bounds.lower > 2 else 1, min(limits, default=None))

    return [
        InputSpec(
            name,
            str(tensor.numpy().dtype),
            [axis(size) for size in dims(node)[1:]],
            conventions.fills.get(name),
        )
        for (name, tensor), node in zip(example.items(), traced.inputs, strict=True)
    ]


def _length_input(traced: Trace, stream: Dims, example: Mapping[str, Tensor]) -> str | None:
    """The input whose second axis sets the stream's length."""
    if any(tensor.ndim > 3 for tensor in example.values()):
        return None
    length = set().union(*map(symbols, stream[1:2]))
    pairs = zip(example, traced.inputs, strict=True)
    return next((name for name, node in pairs if length.intersection(dims(node)[1:2])), None)


def _per_token_outputs(stream: Dims, head: Piece, names: list[str]) -> list[str]:
    pairs = zip(names, results(head.graph), strict=True)
    return [name for name, node in pairs if len(stream) == 3 and dims(node)[:2] == stream[:2]]


def _body(stacks: Sequence[Stack], sections: Sequence[Section]) -> list[ops.Op]:
    """The blocks of all stacks are numbered in one run."""
    body: list[ops.Op] = []
    for stack, section in zip(stacks, sections, strict=True):
        first = sum(len(op.blocks) for op in body)
        body += [_bridge(stack, section, first)] if body else []
        body += [ops.Block(index, piece) for index, piece in enumerate(section.blocks, first)]
    return body


def _bridge(stack: Stack, section: Section, first: int) -> ops.Bridge:
    """Where the tokens are other ones from here on, so is their mask."""
    graph, row_axes = section.lead.copy_graph(), dict(section.row_axes)
    if dims(results(graph)[0])[:2] != dims(section.lead.stream)[:2]:
        with graph.inserting_before(graph.output_node()):
            mask, row_axes[MASK] = all_real(graph, results(graph)[0]), 0
        graph.output_node().args = ((*results(graph), mask),)
    return ops.Bridge(Piece(section.lead, graph), row_axes, stack.name, first)


@torch.no_grad()
def _check_against_model(program: Program, flat: FlatCall) -> None:
    """Export records one path through Python code, so try a shape that it did not see."""
    inputs = other_shape(program)
    expected = _call(flat, inputs)[1]
    try:
        torch.testing.assert_close(
            program(inputs).answers, tuple(expected.values()), rtol=1e-3, atol=1e-4
        )
    except (AssertionError, RuntimeError) as error:
        raise CaptureError(
            "The exported graph and the model disagree on a shape other than the example's "
            f"({summary_of(error)}). The forward must not be random or branch on sizes."
        ) from error
