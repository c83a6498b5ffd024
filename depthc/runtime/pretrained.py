"""What `transformers.pipeline` asks of a model. Only a caller who has transformers gets here."""

from __future__ import annotations

import functools
import importlib
import json
import sys
from pathlib import Path
from typing import Any

from depthc.errors import InputError
from depthc.runtime.manifest import CONFIG_FILE, Manifest

_HEADS = (
    *("SequenceClassification", "TokenClassification", "ImageClassification"),
    *("ObjectDetection", "SemanticSegmentation", "CausalLM"),
)
_registered: set[type] = set()


class AsPretrained:
    manifest: Manifest
    folder: Path
    input_modalities = output_modalities = "text"

    @functools.cached_property
    def config(self) -> Any:
        """Built from the file alone. Its model type is only ever one of transformers' own."""
        if CONFIG_FILE not in self.manifest.files:
            raise AttributeError("This model has no config: it did not come from transformers.")
        transformers, given = (
            _transformers(type(self)),
            json.loads((self.folder / CONFIG_FILE).read_bytes()),
        )
        known = given.get("model_type") in transformers.CONFIG_MAPPING
        kind = (
            transformers.CONFIG_MAPPING[given["model_type"]]
            if known
            else transformers.PreTrainedConfig
        )
        return kind.from_dict(given)

    @property
    def generation_config(self) -> Any:
        defaults = self.manifest.language.defaults if self.manifest.language else {}
        return _transformers(type(self)).GenerationConfig.from_dict(dict(defaults))

    @property
    def device(self) -> Any:
        """Where it wants its inputs. Outputs go back to wherever they came from."""
        if "transformers.pipelines" in sys.modules:  # It is the first thing that a pipeline asks.
            _transformers(type(self))
        return importlib.import_module("torch").device("cpu")

    @property
    def dtype(self) -> Any:
        return importlib.import_module("torch").float32

    def can_generate(self) -> bool:
        return self.manifest.language is not None

    def forward(self, *args: Any, **inputs: Any) -> Any:
        return self(*args, **inputs)  # type: ignore[operator]

    def eval(self) -> Any:
        return self

    def to(self, device: Any) -> Any:
        """A pipeline asks for a GPU wherever there is one. The target has settled that already."""
        if "torch." in str(device):
            raise InputError(
                f"A compiled model cannot become {device}. Compile it with precision=."
            )
        return self


def _transformers(model_class: type) -> Any:
    """With the class made known to it, or a pipeline would report that it is not supported."""
    transformers = importlib.import_module("transformers")
    if model_class not in _registered:
        _registered.add(model_class)
        stand_in = type(f"{model_class.__name__}Config", (transformers.PreTrainedConfig,), {})
        for head in _HEADS:
            getattr(transformers, f"AutoModelFor{head}").register(stand_in, model_class)
    return transformers
