"""The dense peers: the same model through transformers.exporters, Optimum and OpenVINO."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch.export import Dim
from transformers import AutoModelForSequenceClassification, AutoTokenizer

# optimum-onnx needs an older transformers than depthc does, so it gets an environment of its own.
OPTIMUM_ENVIRONMENT = Path.home() / ".cache" / "depthc" / "optimum-environment"
OPTIMUM_PACKAGES = ["torch==2.13.0", "optimum-onnx[onnxruntime]==0.1.0"]


def export_with_transformers(model: Path, folder: Path, precision: str) -> Path:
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
    texts = ["a short example", "a somewhat longer example text"]
    inputs = AutoTokenizer.from_pretrained(model)(texts, padding=True, return_tensors="pt")
    # Naming the axes that vary is the exporter's fastest way.
    axes = {name: {0: Dim.DYNAMIC, 1: Dim.DYNAMIC} for name in inputs}
    exported = OnnxExporter().export(
        AutoModelForSequenceClassification.from_pretrained(model),
        dict(inputs),
        config=OnnxConfig(
            dynamic=True, dynamic_shapes=axes, ort_fusions="cpu", quantizer=quantizer
        ),
    )
    exported.save_pretrained(folder)
    return folder / "model.onnx"


def export_with_optimum(model: Path, folder: Path, precision: str) -> Path:
    """At optimisation level O2, the highest that does not approximate."""
    python = OPTIMUM_ENVIRONMENT / "bin" / "python"
    if not (OPTIMUM_ENVIRONMENT / "bin" / "optimum-cli").exists():
        subprocess.run([sys.executable, "-m", "venv", OPTIMUM_ENVIRONMENT], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *OPTIMUM_PACKAGES], check=True)
    script = Path(__file__).with_name("optimum_export.py")
    subprocess.run([python, script, model, folder, precision], check=True, stdout=sys.stderr)
    return folder / "model.onnx"


PEERS = {"transformers.exporters": export_with_transformers, "Optimum": export_with_optimum}


def peer_file(name: str, model: Path, precision: str) -> Path:
    """Exported once, and kept beside the model."""
    folder = model.with_name(f"{model.name}-peers") / f"{name}-{precision}"
    done = folder / "model.onnx"
    if done.exists() and done.stat().st_mtime > (model / "model.safetensors").stat().st_mtime:
        return done
    return PEERS[name](model, folder, precision)


class OpenVinoInt8:
    """NNCF's static quantization for transformers, behind the interface of depthc's engines."""

    def __init__(
        self, model: Path, calibration: Sequence[Mapping[str, np.ndarray]], threads: int
    ) -> None:
        sys.modules["openvino_telemetry"] = (
            None  # Both libraries then fall back to sending nothing.
        )
        import openvino

        file = model.with_name(f"{model.name}-peers") / "OpenVINO-int8" / "model.xml"
        if not file.exists():
            import nncf

            dense = AutoModelForSequenceClassification.from_pretrained(model)
            example = {name: torch.tensor(array) for name, array in calibration[0].items()}
            quantized = nncf.quantize(
                openvino.convert_model(dense, example_input=example),
                nncf.Dataset(calibration),
                model_type=nncf.ModelType.TRANSFORMER,
                subset_size=len(calibration),
            )
            openvino.save_model(quantized, file, compress_to_fp16=False)
        settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
        self.request = openvino.Core().compile_model(file, "CPU", settings).create_infer_request()

    def run(self, feed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {"logits": self.request.infer(dict(feed))[0]}
