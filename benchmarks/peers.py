"""The dense peers: the same model through transformers.exporters, Optimum and OpenVINO."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch.export import Dim

from depthc.sources import SourceModel

# optimum-onnx needs an older transformers than depthc does, so it gets an environment of its own.
OPTIMUM_ENVIRONMENT = Path.home() / ".cache" / "depthc" / "optimum-environment"
OPTIMUM_PACKAGES = ["torch==2.13.0", "optimum-onnx[onnxruntime]==0.1.0", "pillow"]


def _with_inputs(
    model: Path | str,
) -> tuple[torch.nn.Module, dict[str, torch.Tensor], dict[str, list[int]]]:
    """The model, a padded batch, and each input's axes that vary."""
    source = SourceModel.of(model)
    captured = source.capture(None, None)
    specs = captured.signature.inputs
    free = {s.name: [0, *(n for n, axis in enumerate(s.axes, 1) if axis.name)] for s in specs}
    return source.module, dict(captured.origin.example), free


def export_with_transformers(model: Path | str, folder: Path, precision: str) -> Path:
    """Fused for the CPU. int8 is dynamic and per channel, with 7-bit weights as x86 needs."""
    from transformers.exporters import (
        OnnxConfig,
        OnnxExporter,
        OnnxRuntimeDynamicConfig,
        OnnxRuntimeQuantizer,
    )

    settings = OnnxRuntimeDynamicConfig(
        op_types_to_quantize=["MatMul"],
        per_channel=True,
        reduce_range=True,
        extra_options={"DefaultTensorType": 1},  # Fused ops defeat shape inference; 1 is float.
    )
    quantizer = OnnxRuntimeQuantizer(settings) if precision == "int8" else None
    module, inputs, free = _with_inputs(model)
    # Naming the axes that vary is the exporter's fastest way.
    axes = {name: dict.fromkeys(free[name], Dim.DYNAMIC) for name in inputs}
    exported = OnnxExporter().export(
        module,
        inputs,
        config=OnnxConfig(
            dynamic=True, dynamic_shapes=axes, ort_fusions="cpu", quantizer=quantizer
        ),
    )
    exported.save_pretrained(folder)
    return folder / "model.onnx"


def export_with_optimum(
    model: Path | str, folder: Path, precision: str, task: str = "text-classification"
) -> Path:
    """At optimisation level O2, the highest that does not approximate."""
    python = OPTIMUM_ENVIRONMENT / "bin" / "python"
    if not (OPTIMUM_ENVIRONMENT / "bin" / "optimum-cli").exists():
        subprocess.run([sys.executable, "-m", "venv", OPTIMUM_ENVIRONMENT], check=True)
        install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", python]
        subprocess.run([*install, *OPTIMUM_PACKAGES], check=True)
    script = Path(__file__).with_name("optimum_export.py")
    subprocess.run([python, script, model, folder, precision, task], check=True, stdout=sys.stderr)
    return folder / "model.onnx"


PEERS = {"transformers.exporters": export_with_transformers, "Optimum": export_with_optimum}


def peer_file(name: str, model: Path, precision: str) -> Path:
    """Exported once, and kept beside the model."""
    folder = model.with_name(f"{model.name}-peers") / f"{name}-{precision}"
    done = folder / "model.onnx"
    if done.exists() and done.stat().st_mtime > (model / "model.safetensors").stat().st_mtime:
        return done
    return PEERS[name](model, folder, precision)


class OpenVino:
    """Behind the interface of depthc's engines. It is told to use fp32, or it would use bf16.

    Given inputs to calibrate on, it is in int8, by NNCF's static quantization for transformers.
    """

    def __init__(
        self,
        model: Path | str,
        folder: Path,
        threads: int,
        calibration: Sequence[Mapping[str, np.ndarray]] = (),
    ) -> None:
        sys.modules["openvino_telemetry"] = None  # Both libraries then send nothing.
        import openvino

        if not (file := folder / "model.xml").exists():
            module, inputs, _ = _with_inputs(model)
            converted = openvino.convert_model(module, example_input=inputs)
            if calibration:
                import nncf

                converted = nncf.quantize(
                    converted,
                    nncf.Dataset(calibration),
                    model_type=nncf.ModelType.TRANSFORMER,
                    subset_size=len(calibration),
                )
            openvino.save_model(converted, file, compress_to_fp16=False)
        settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
        settings |= {} if calibration else {"INFERENCE_PRECISION_HINT": "f32"}
        self.request = openvino.Core().compile_model(file, "CPU", settings).create_infer_request()

    def run(self, feed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {"logits": self.request.infer(dict(feed))[0]}
