"""Runs in Optimum's own environment: optimum_export.py MODEL FOLDER PRECISION TASK."""

import sys
import tempfile
from pathlib import Path

from onnxruntime.quantization import quantize_dynamic
from optimum import onnxruntime as optimum
from optimum.onnxruntime.configuration import AutoOptimizationConfig

HEADS = {
    "text-classification": "SequenceClassification",
    "token-classification": "TokenClassification",
    "question-answering": "QuestionAnswering",
    "feature-extraction": "FeatureExtraction",
    "image-classification": "ImageClassification",
    "semantic-segmentation": "SemanticSegmentation",
}

model, folder, precision, task = sys.argv[1:]
exported = getattr(optimum, f"ORTModelFor{HEADS[task]}").from_pretrained(model, export=True)
with tempfile.TemporaryDirectory() as work:
    fused = work if precision == "int8" else folder
    optimum.ORTOptimizer.from_pretrained(exported).optimize(
        AutoOptimizationConfig.O2(), save_dir=fused, file_suffix=None
    )
    if precision == "int8":
        # What ORTQuantizer calls. It cannot itself pass the type that a fused graph needs.
        Path(folder).mkdir(parents=True, exist_ok=True)
        quantize_dynamic(
            Path(fused, "model.onnx"),
            Path(folder, "model.onnx"),
            op_types_to_quantize=["MatMul", "Attention"],
            per_channel=True,
            reduce_range=True,
            extra_options={"DefaultTensorType": 1},
        )
