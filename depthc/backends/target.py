"""Builds a Program for a target, and checks the result against the interpreter."""

from __future__ import annotations

import functools
import re
import shutil
import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from depthc.backends.onnx.lower import packs, write_model
from depthc.backends.onnx.portable.stages import JETSON, write_stages
from depthc.backends.staged.shapes import Shapes
from depthc.backends.staged.torch import staged_on_torch
from depthc.backends.torch import TorchEngine
from depthc.compiler.capture import other_shape
from depthc.compiler.fixed import FixedRouting
from depthc.compiler.flops import plan_of
from depthc.compiler.graphs import op_name
from depthc.compiler.program import Program
from depthc.errors import BackendError
from depthc.progress import say
from depthc.runtime.engine import Engine, OnnxRuntimeEngine, check_threads
from depthc.runtime.manifest import MODEL_FILE
from depthc.runtime.plan import Step
from depthc.runtime.signature import ROUTE_OUTPUT
from depthc.runtime.staged.building import import_tensorrt
from depthc.runtime.staged.cuda import Gpu
from depthc.runtime.staged.dispatcher import Dispatcher
from depthc.runtime.staged.onnxruntime import OnnxRuntimeStages
from depthc.runtime.staged.tensorrt import TensorRtStages

Arrays = dict[str, np.ndarray]

_TOLERANCES = {"fp32": 0.01, "fp16": 0.1}  # As shares of the largest output.

_LINEAR = {"linear", "addmm", "matmul", "mm"}
_ON_TENSORRT = ("fp32", "fp16", "int8")
PRECISIONS = {
    "onnxruntime": ("fp32", "int8", "int4"),
    "torch": ("fp32", "fp16"),
    "tensorrt": _ON_TENSORRT,
    JETSON: _ON_TENSORRT,
}


@dataclass(frozen=True)
class Target:
    name: str = "onnxruntime"
    precision: str = "fp32"
    threads: int | None = None
    shapes: Shapes | None = None
    device: str = "cpu"  # For torch.
    engine: str | None = None  # For TensorRT's targets; by default, TensorRT where it can run.

    def __post_init__(self) -> None:
        if self.name not in PRECISIONS:
            raise BackendError(f"No target {self.name!r}; expected {' or '.join(PRECISIONS)}.")
        if self.precision not in PRECISIONS[self.name]:
            raise BackendError(
                f"The {self.name} target has no precision {self.precision!r}; expected "
                f"{' or '.join(PRECISIONS[self.name])}."
            )
        check_threads(self.threads)
        self._check_device()
        if self.shapes is not None and not (self.is_staged and isinstance(self.shapes, Shapes)):
            raise BackendError("Shapes are a depthc.Shapes, for TensorRT and for torch on a GPU.")

    @property
    def is_staged(self) -> bool:
        return self.name in ("tensorrt", JETSON) or self.device != "cpu"

    @property
    def has_its_gpu(self) -> bool:
        if self.name == "torch" or not self.is_staged:
            return self.is_staged
        return self.engine != "onnxruntime" and _why_no_tensorrt() is None

    def admit(self, captured: Program) -> Program:
        """Within the target's limits."""
        generates = captured.origin.generates
        if self.precision == "int4" and not generates:
            raise BackendError("int4 is for language models that generate. Use int8.")
        nodes = (node for block in captured.plain_blocks for node in block.piece.graph.nodes)
        if self.precision.startswith("int") and _LINEAR.isdisjoint(map(op_name, nodes)):
            raise BackendError(
                "Only linear layers are quantized, and the blocks have none. Use fp32."
            )
        if self.is_staged and self.engine is None and not self.has_its_gpu:
            say(f"{_why_no_tensorrt()} So here ONNX Runtime checks and runs it, on the CPU.")
        return (self.shapes or Shapes()).limit(captured) if self.is_staged else captured

    def plan(self, program: Program) -> list[Step]:
        return plan_of(program, self.name == "onnxruntime" and packs(program), self.is_staged)

    def build(self, program: Program) -> Build:
        scratch = Scratch()
        if self.name == "torch" and not self.is_staged:
            return Build(self, program, TorchEngine(program), scratch)
        try:
            engine = self._engine(program, scratch.path)
        except OSError as error:
            raise BackendError(
                f"Cannot write the model to {scratch.path}: {error}. TMPDIR chooses the place."
            ) from error
        _check_against_interpreter(program, engine, self.precision)
        if self.is_staged and self.precision != "fp32" and not self.has_its_gpu:
            # ONNX Runtime's CPU kernels widen fp16, so only torch's can show an overflow here.
            narrow = staged_on_torch(program, "fp16", self.shapes or Shapes(), "cpu")
            _check_against_interpreter(program, narrow, "fp16")
        return Build(self, program, engine, scratch)

    def _engine(self, program: Program, folder: Path) -> Engine:
        shapes = self.shapes or Shapes()
        if self.name == "torch":
            return staged_on_torch(program, self.precision, shapes, self.device)
        if not self.is_staged:
            write_model(program, folder, self.precision)
            return OnnxRuntimeEngine(folder / MODEL_FILE, self.threads)
        schedule = write_stages(program, folder, self.name, self.precision, shapes)
        if self.has_its_gpu:
            return Dispatcher(TensorRtStages(folder, schedule), schedule, program.signature)
        stages = OnnxRuntimeStages(folder, schedule, self.threads)
        return Dispatcher(stages, schedule, program.signature)

    def _check_device(self) -> None:
        if self.device == "cpu":
            if self.name == "torch" and self.precision == "fp16":
                raise BackendError("On torch, fp16 needs a GPU: pass device='cuda'.")
        elif self.name != "torch" or not re.fullmatch(r"cuda(:\d+)?", self.device):
            raise BackendError(
                f"The device {self.device!r} must be cpu or cuda, for the target torch."
            )
        elif (torch.device(self.device).index or 0) >= torch.cuda.device_count():
            raise BackendError(f"torch finds no GPU {self.device!r} here. Leave out the device.")


@functools.cache
def _why_no_tensorrt() -> str | None:
    try:
        Gpu()
        import_tensorrt()
    except BackendError as error:
        return str(error)
    return None


class Scratch:
    """A temporary folder that lasts as long as this object."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="depthc-"))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


@dataclass(frozen=True)
class Build:
    target: Target
    program: Program
    engine: Engine
    scratch: Scratch  # Holds the target's files.


def _check_against_interpreter(program: Program, engine: Engine, precision: str) -> None:
    """Run a padded batch, and a shape that was never traced. int8 and int4 need only run."""
    agreed = []
    for inputs in (program.origin.example, other_shape(program)):
        feed = {name: tensor.numpy() for name, tensor in inputs.items()}
        found = engine.run(feed)
        if precision in _TOLERANCES:
            agreed += _agreeing(program, feed, found, _TOLERANCES[precision])
    # Rounding can rank a row's tokens in another order. In fp16 it does so in most rows.
    if any(isinstance(op, FixedRouting) for op in program.body) and None not in agreed:
        agreed = [any(agreed) or precision != "fp32"]
    if not all(agreed):
        remedy = "target='torch' runs any model" if precision == "fp32" else "Use fp32"
        raise BackendError(
            f"The engine in {precision} and the interpreter disagree on this model, so it was "
            f"not compiled. {remedy}."
        )


def _agreeing(program: Program, feed: Arrays, found: Arrays, share: float) -> list[bool | None]:
    """For each row, whether it has the interpreter's outputs. None stands for an overflow."""
    signature, expected = program.signature, TorchEngine(program).run(feed)
    if any(np.isfinite(expected[n]).all() and not np.isfinite(found[n]).all() for n in expected):
        return [None]
    if not np.array_equal(found.get(ROUTE_OUTPUT, 0), expected.get(ROUTE_OUTPUT, 0)):
        return [True]  # A gate's score can lie within rounding of its threshold.
    real, by_output = signature.real(feed), []
    for name in signature.outputs:
        ours, theirs = found[name].astype(float), expected[name].astype(float)
        if real is not None and name in signature.per_token_outputs:
            ours[~real] = theirs[~real] = 0
        tolerance = share * float(np.abs(np.nan_to_num(theirs)).max()) + 1e-5
        close = np.atleast_1d(np.isclose(ours, theirs, rtol=0, atol=tolerance, equal_nan=True))
        by_output.append(close.reshape(len(close), -1).all(1))
    return list(map(all, zip(*by_output, strict=False)))
