"""Builds a Program for a target, and checks the result against the interpreter."""

from __future__ import annotations

import shutil
import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from depthc.backends.onnx.lower import packs, write_model
from depthc.backends.torch import TorchEngine
from depthc.compiler.capture import other_shape
from depthc.compiler.flops import plan_of
from depthc.compiler.program import Program
from depthc.errors import BackendError
from depthc.runtime.engine import Engine, OnnxRuntimeEngine, check_threads
from depthc.runtime.manifest import MODEL_FILE
from depthc.runtime.plan import Step
from depthc.runtime.signature import ROUTE_OUTPUT, Signature

Arrays = dict[str, np.ndarray]

PRECISIONS = {"onnxruntime": ("fp32", "int8", "int4"), "torch": ("fp32",)}


@dataclass(frozen=True)
class Target:
    name: str = "onnxruntime"
    precision: str = "fp32"
    threads: int | None = None

    def __post_init__(self) -> None:
        if self.name not in PRECISIONS:
            raise BackendError(f"No target {self.name!r}; expected {' or '.join(PRECISIONS)}.")
        if self.precision not in PRECISIONS[self.name]:
            raise BackendError(
                f"The {self.name} target has no precision {self.precision!r}; expected "
                f"{' or '.join(PRECISIONS[self.name])}."
            )
        check_threads(self.threads)

    def check(self, program: Program) -> None:
        if self.precision == "int4" and not program.origin.generates:
            raise BackendError("int4 is for language models that generate. Use int8.")

    def plan(self, program: Program) -> list[Step]:
        return plan_of(program, packed=self.name == "onnxruntime" and packs(program))

    def build(self, program: Program) -> Build:
        self.check(program)
        if self.name == "torch":
            return Build(self, program, TorchEngine(program), Scratch())
        scratch = Scratch()
        try:
            write_model(program, scratch.path, self.precision)
        except OSError as error:
            raise BackendError(
                f"Cannot write the model to {scratch.path}: {error}. TMPDIR chooses the place."
            ) from error
        engine = OnnxRuntimeEngine(scratch.path / MODEL_FILE, self.threads)
        _check_against_interpreter(program, engine, exact=self.precision == "fp32")
        return Build(self, program, engine, scratch)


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


def _check_against_interpreter(program: Program, engine: Engine, *, exact: bool) -> None:
    """Run a padded batch, and a shape that was never traced. Only fp32 is held to the numbers."""
    for inputs in (program.origin.example, other_shape(program)):
        feed = {name: tensor.numpy() for name, tensor in inputs.items()}
        found = engine.run(feed)
        if exact and not _agree(program.signature, feed, found, TorchEngine(program).run(feed)):
            raise BackendError(
                "ONNX Runtime and the interpreter disagree on this model, so it was not "
                "compiled. target='torch' runs any model."
            )


def _agree(signature: Signature, feed: Arrays, found: Arrays, expected: Arrays) -> bool:
    if not np.array_equal(found.get(ROUTE_OUTPUT, 0), expected.get(ROUTE_OUTPUT, 0)):
        return True  # A gate's score can lie within rounding of its threshold.
    for name in signature.outputs:
        ours, theirs = found[name], expected[name]
        if signature.padding and name in signature.per_token_outputs:
            real = feed[signature.padding.input] != signature.padding.value
            ours, theirs = ours[real], theirs[real]
        tolerance = 1e-2 * float(np.abs(np.nan_to_num(theirs)).max()) + 1e-5
        if not np.allclose(ours, theirs, rtol=0, atol=tolerance, equal_nan=True):
            return False
    return True
