"""Turns an ordinary module (a gate, a head, a router) into a Piece of a given Program."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from depthc.compiler.cutting import cut
from depthc.compiler.graphs import Dims, dims, example_shape, results
from depthc.compiler.padding import scramble
from depthc.compiler.piece import HIDDEN, MASK, Piece
from depthc.compiler.program import Program
from depthc.compiler.tracing import Trace, trace
from depthc.errors import PolicyError, summary_of

_ROWS = 3

_traces: dict[Hashable, Trace] = {}


class _Adapter(nn.Module):
    """Lets a module leave out the mask, and give a score as [rows, 1] or as a bool.

    A map of [rows, channels, height, width] reaches it as tokens, one for each pixel.
    """

    def __init__(self, module: nn.Module, scores: bool, is_map: bool = False) -> None:
        super().__init__()
        self.module = copy.deepcopy(module).to("cpu", torch.float32).eval()
        self.scores, self.is_map = scores, is_map
        parameters = inspect.signature(module.forward).parameters.values()
        self.takes_one = len(parameters) == 1 and not any(
            parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters
        )

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        for tensor in tensors[1:]:
            torch._check(tensor.shape[0] == tensors[0].shape[0])
            torch._check(tensor.shape[1] == tensors[0].shape[1])
        if self.is_map:
            pixels = tensors[0].flatten(2).transpose(1, 2)
            tensors = pixels, pixels.new_ones(pixels.shape[:2], dtype=torch.bool)
        result = self.module(*tensors[: 1 if self.takes_one else None])
        if isinstance(result, tuple | list):  # The head of a model with several outputs.
            return tuple(part.float() for part in result)
        if self.scores and result.ndim == 2 and result.shape[1] == 1:
            result = result.squeeze(1)
        return (result.float(),)


def stream_reader(
    program: Program,
    block: int,
    module: nn.Module,
    *,
    scores: bool = False,
    per_token: bool = False,
) -> Piece:
    """A piece for `module(hidden, mask)` beside a block. `scores` says that it gives one a row.

    With `per_token` its rows are one token long, so it cannot see what comes later.
    """
    stream = program.stream_at(block)
    hidden = _random_rows(example_shape(stream))
    hidden = hidden[:, :1].contiguous() if per_token else hidden
    mask = torch.ones(hidden.shape[:2], dtype=torch.bool)
    free = [] if per_token else _free_axes(dims(stream))
    inputs = {HIDDEN: hidden, MASK: mask}
    piece = _piece(
        _Adapter(module, scores, hidden.ndim == 4),
        inputs,
        [free, [axis for axis in free if axis == 1]],
    )
    _check_rows_stand_alone(program, piece, hidden, mask)
    piece.meta["source"] = module  # Training hands the piece's weights back to it.
    return piece


def answer_reader(head: Piece, gate: nn.Module, history: int = 0) -> Piece:
    """A piece for `gate(*answers, *earlier)`, which scores what `head` gives."""
    answers = results(head.graph) + results(head.graph)[:1] * history
    example = {f"answers_{n}": _random_rows(example_shape(node)) for n, node in enumerate(answers)}
    return _piece(_Adapter(gate, scores=True), example, [_free_axes(dims(n)) for n in answers])


def source_weights(piece: Piece) -> dict[str, Tensor]:
    """A piece's own copies of its module's weights, under that module's names for them."""
    return {path.removeprefix("module."): weight for path, weight in piece.weights.items()}


def _random_rows(shape: Sequence[int]) -> Tensor:
    return torch.randn(_ROWS, *shape[1:], generator=torch.Generator().manual_seed(0))


def _free_axes(shape: Dims) -> list[int]:
    return [axis for axis, size in enumerate(shape) if axis and not isinstance(size, int)]


def _piece(adapter: _Adapter, inputs: dict[str, Tensor], free_axes: list[list[int]]) -> Piece:
    name = type(adapter.module).__name__
    try:
        traced = _trace_once(adapter, list(inputs.values()), free_axes)
    except Exception as error:
        shapes = ", ".join(f"{key} {list(tensor.shape)}" for key, tensor in inputs.items())
        raise PolicyError(
            f"{name} does not export on {shapes} ({summary_of(error)}). It must suit this "
            "model's width, return one tensor, and not branch on the values in a tensor."
        ) from error
    if any(isinstance(dims(traced.inputs[0])[axis], int) for axis in free_axes[0]):
        raise PolicyError(f"{name} takes one length only; it must take any that the model does.")
    piece = cut(traced, dict(zip(traced.inputs, inputs, strict=True)), results(traced.graph))
    piece.meta["name"] = name
    return piece


def _trace_once(adapter: _Adapter, inputs: list[Tensor], free_axes: list[list[int]]) -> Trace:
    """Export takes far longer than the rest of a pass, and a policy has a gate a block."""
    graph_key = getattr(adapter.module, "graph_key", None)
    if graph_key is None:
        return trace(adapter, inputs, free_axes)
    key = (graph_key, adapter.scores, inputs[0].shape, len(inputs), str(free_axes))
    if key not in _traces:
        _traces[key] = trace(adapter, inputs, free_axes)
    return replace(_traces[key], weights=_traces[key].weights | dict(adapter.named_parameters()))


@torch.no_grad()
def _check_rows_stand_alone(program: Program, piece: Piece, hidden: Tensor, mask: Tensor) -> None:
    """A row must get the same result alone as it does padded and among others."""
    alone = hidden[:1], mask[:1]
    if program.signature.padding is not None and hidden.ndim == 3:
        length = (hidden.shape[1] + 1) // 2
        mask = mask.clone()
        mask[0, length:] = False
        hidden = scramble(hidden, mask)
        if _free_axes(dims(piece.stream)):
            alone = hidden[:1, :length], mask[:1, :length]
        else:
            alone = alone[0], mask[:1]
    expected, found = piece(*alone)[0], piece(hidden, mask)[0]
    if found.ndim == 0 or len(found) != _ROWS:
        return  # The verifier has the better message for a wrong shape.
    found = found[tuple(map(slice, expected.shape))]
    if not torch.allclose(found, expected, rtol=1e-3, atol=1e-4):
        raise PolicyError(
            f"{piece.meta['name']} gives a row different results alone and in a padded batch. "
            "Treat each row on its own, and pool over real tokens only: forward(hidden, mask) "
            "gets a mask that is True on them, and depthc.masked_mean uses it."
        )
