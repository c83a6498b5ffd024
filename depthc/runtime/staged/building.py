"""Builds a stage's TensorRT engine, and keeps it for this GPU and this version."""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import os
import sys
from pathlib import Path
from typing import Any, Callable

from depthc.errors import BackendError
from depthc.runtime.folders import staging
from depthc.runtime.staged.schedule import Schedule, Stage

_MODULES = ("tensorrt", "tensorrt_rtx", "tensorrt_rtx_bindings")
_OLDEST = (8, 5)
_DIGEST_BYTES = hashlib.sha256().digest_size


def import_tensorrt() -> Any:
    for name in _MODULES:
        with contextlib.suppress(ImportError):
            trt = importlib.import_module(name)
            if name == "tensorrt" and tuple(map(int, trt.__version__.split(".")[:2])) < _OLDEST:
                raise BackendError(f"TensorRT is {trt.__version__}; depthc needs 8.5 or later.")
            return trt
    raise BackendError("TensorRT is not installed. JetPack has it, and so does depthc[tensorrt].")


def build_engine(
    trt: Any, logger: Any, folder: Path, schedule: Schedule, stage: Stage, capability: Any = None
) -> bytes:
    """TensorRT-RTX can build for a `capability` with no GPU at hand."""
    builder, flags = trt.Builder(logger), trt.NetworkDefinitionCreationFlag
    typed = hasattr(flags, "STRONGLY_TYPED") or not hasattr(flags, "EXPLICIT_BATCH")
    flag = getattr(flags, "STRONGLY_TYPED" if typed else "EXPLICIT_BATCH", None)
    network = builder.create_network(0 if flag is None else 1 << int(flag))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(folder / stage.file)):
        problems = "; ".join(str(parser.get_error(n)) for n in range(parser.num_errors))
        raise BackendError(f"TensorRT {trt.__version__} cannot read {stage.file}: {problems:.600}")
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    for name, port in stage.inputs.items():
        profile.set_shape(name, *schedule.shapes(port))
    config.add_optimization_profile(profile)
    config.clear_flag(trt.BuilderFlag.TF32)  # It would round fp32 products as fp16 does.
    if not typed:
        _follow_the_graphs_types(trt, network, config, schedule.precision)
    if capability is not None:
        config.num_compute_capabilities = 1
        config.set_compute_capability(capability, 0)
    if (engine := builder.build_serialized_network(network, config)) is None:
        raise BackendError(
            f"TensorRT {trt.__version__} cannot build {stage.file}; its log above says why. If "
            "memory ran out, compile with a smaller max_batch or max_length."
        )
    return bytes(engine)


def _follow_the_graphs_types(trt: Any, network: Any, config: Any, precision: str) -> None:
    """Version 8 needs leave to use a type, and then uses it everywhere, norms' sums included."""
    if precision == "fp32":
        return
    config.set_flag(trt.BuilderFlag.FP16)
    config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    if precision == "int8":
        config.set_flag(trt.BuilderFlag.INT8)
    arithmetic = trt.LayerType.REDUCE, trt.LayerType.ELEMENTWISE, trt.LayerType.UNARY
    for layer in map(network.get_layer, range(network.num_layers)):
        if layer.type in arithmetic and layer.get_output(0).dtype == trt.DataType.FLOAT:
            layer.precision = trt.DataType.FLOAT
            layer.set_output_type(0, trt.DataType.FLOAT)


def cached_engine(identity: Any, build: Callable[[], bytes], load: Callable[[bytes], Any]) -> Any:
    """One that is damaged, or that TensorRT no longer takes, is built again."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "depthc", "engines")
    path = folder / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}.engine"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        digest, plan = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if hashlib.sha256(plan).digest() == digest and (engine := load(plan)) is not None:
            return engine
        print(f"{path} is damaged or stale, so it is built again.", file=sys.stderr)
    plan = build()
    try:
        with staging(path) as staged:
            staged.write_bytes(hashlib.sha256(plan).digest() + plan)
    except OSError as error:
        print(f"Cannot keep the engine in {folder}: {error.strerror}.", file=sys.stderr)
    if (engine := load(plan)) is None:
        raise BackendError("TensorRT cannot load the engine that it built; its log says why.")
    return engine
