"""The model that the user named, with what transformers knows about calling it."""

from __future__ import annotations

import functools
import hashlib
import inspect
import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from depthc.compiler.capture import Conventions, capture
from depthc.compiler.graphs import dims, results
from depthc.compiler.program import Program
from depthc.errors import CaptureError
from depthc.evaluation.tasks import Regressor, Task
from depthc.passes.cache_attention import final_signature
from depthc.progress import say
from depthc.runtime.classifier import Classifier
from depthc.runtime.manifest import Language, Question, TextSettings
from depthc.runtime.text import TEXT_INPUTS, TextEncoder
from depthc.sources.causal import capture_for_a_cache, describe_language, is_causal
from depthc.sources.loading import load_model, load_tokenizer

Model = nn.Module | str | os.PathLike[str]

_EXAMPLE_LENGTH = 8
_PLAIN_CALL = {"return_dict": True, "output_hidden_states": False, "output_attentions": False}


@dataclass
class SourceModel:
    module: nn.Module
    processor: Any = None

    @classmethod
    def of(cls, model: Model, processor: Any = None, *, needs_text: bool = False) -> SourceModel:
        """A name brings its own tokenizer. So does a model object, if text must be read."""
        named = isinstance(model, str | os.PathLike)
        module = load_model(str(model)) if named else model
        if not isinstance(module, nn.Module):
            raise CaptureError(
                f"The model is a {type(model).__name__}; expected an nn.Module, a hub name or "
                "a folder."
            )
        source = cls(module, processor)
        if processor is None and source.question:
            source.processor = processor = module.processor
        takes_text = getattr(module, "main_input_name", None) == "input_ids"
        if processor is None and takes_text and source.name and (named or needs_text):
            source.processor = load_tokenizer(source.name)
        return source

    @property
    def config(self) -> Any:
        return getattr(self.module, "config", None)

    @property
    def name(self) -> str | None:
        name = getattr(self.module, "name_or_path", None) or None
        return str(Path(name).resolve()) if name and os.path.isdir(name) else name

    @property
    def question(self) -> Question | None:
        question = getattr(self.module, "question", None)
        return question if isinstance(question, Question) else None

    @property
    def is_causal(self) -> bool:
        return is_causal(self.module)

    @cached_property
    def fingerprint(self) -> str:
        return weights_fingerprint(self.module)

    def capture(self, example_inputs: Mapping[str, Any] | None, stack: str | None) -> Program:
        example = self._example() if example_inputs is None else example_inputs
        plain = functools.partial(
            capture, self.module, stack=stack, conventions=self._conventions()
        )
        usual = {"input_ids", "attention_mask", *self._conventions().ignored}
        if not (self.is_causal and isinstance(example, Mapping) and set() < set(example) <= usual):
            return plain(example)
        try:
            return capture_for_a_cache(self.module, self._random_ids(), plain)
        except CaptureError as error:
            program = plain(example)
            say(f"This model takes no cache, so it can score text and not generate: {error}")
            return program

    def encoder(self, program: Program) -> TextEncoder | None:
        """None unless there is a tokenizer, and it makes all of the program's inputs."""
        tokenizer = getattr(self.processor, "backend_tokenizer", None)
        signature = final_signature(program)
        if tokenizer is None or any(spec.name not in TEXT_INPUTS for spec in signature.inputs):
            return None
        # A tokenizer with no limit reports a huge one.
        limits = [signature.max_length, self.processor.model_max_length]
        limit = min((n for n in limits if n is not None and n < 2**31), default=None)
        pad_ids = [self.processor.pad_token_id, getattr(self.config, "pad_token_id", None), 0]
        pad_id = next(n for n in pad_ids if n is not None)
        settings = TextSettings(limit, pad_id, self.processor.truncation_side)
        if self.question:  # The end of a prompt is what asks.
            settings = replace(settings, cut_side="left", template=self.question.prompt)
        return TextEncoder(tokenizer.to_str(), settings, signature)

    def task(self, program: Program) -> Task | None:
        """None unless the model gives one number, or one score for each class, and nothing else."""
        shapes = [dims(node) for node in results(program.head.piece.graph)]
        problem = getattr(self.config, "problem_type", None)
        if len(shapes) != 1 or len(shapes[0]) != 2:
            return None
        classes, multi_label = shapes[0][1], problem == "multi_label_classification"
        if classes == 1 and not multi_label:
            return Regressor()
        if not isinstance(classes, int) or problem == "regression":
            return None
        names = getattr(self.config, "id2label", None) or {}
        return Classifier([str(names.get(i, i)) for i in range(classes)], multi_label)

    def language(self, program: Program) -> Language | None:
        generates = program.origin.generates
        return describe_language(self.module, self.processor, program) if generates else None

    def save_description(self, folder: Path) -> None:
        """The config and processor files, for tools that read an artifact as a model folder."""
        for part in (self.config, self.processor):
            if hasattr(part, "save_pretrained"):
                part.save_pretrained(folder)

    @property
    def _from_transformers(self) -> bool:
        return hasattr(self.module, "main_input_name") and hasattr(self.config, "model_type")

    def _random_ids(self) -> Tensor:
        vocabulary, generator = (
            self.config.get_text_config().vocab_size,
            torch.Generator().manual_seed(0),
        )
        return torch.randint(vocabulary // 2, vocabulary, (2, _EXAMPLE_LENGTH), generator=generator)

    def _conventions(self) -> Conventions:
        if not self._from_transformers:
            return Conventions()
        parameters = inspect.signature(self.module.forward).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        options = {name: v for name, v in _PLAIN_CALL.items() if takes_any or name in parameters}
        options |= {"use_cache": False} if "use_cache" in parameters else {}
        # Some tokenizers make segment ids for a model that has no use for them.
        ignored = [] if "token_type_ids" in parameters else ["token_type_ids"]
        fills = {"attention_mask": 1, "token_type_ids": 0}
        return Conventions(options, fills, self._max_length(), ignored)

    def _max_length(self) -> int | None:
        positions = getattr(self.config, "max_position_embeddings", None)
        for name, table in self.module.named_modules():
            # As in RoBERTa, a position table with a padding entry counts from just after it.
            is_table = "position" in name and isinstance(table, nn.Embedding)
            if is_table and table.num_embeddings == positions and table.padding_idx is not None:
                return table.num_embeddings - table.padding_idx - 1
        return positions

    def _example(self) -> dict[str, Tensor]:
        main_input = getattr(self.module, "main_input_name", None)
        generator = torch.Generator().manual_seed(0)
        if main_input == "pixel_values" and hasattr(self.config, "image_size"):
            size = self.config.image_size
            sides = (size, size) if isinstance(size, int) else size
            shape = (2, getattr(self.config, "num_channels", 3), *sides)
            return {"pixel_values": torch.randn(shape, generator=generator)}
        parameters = inspect.signature(self.module.forward).parameters
        if "input_ids" not in parameters or not (self._from_transformers or self.processor):
            raise CaptureError(
                f"Cannot make inputs for a {type(self.module).__name__}. Pass example_inputs, "
                "a dict from the names of its arguments to tensors."
            )
        if callable(self.processor):
            made = self.processor(["a short example text"] * 2, return_tensors="pt")
            return {name: made[name] for name in parameters if name in made}
        ids = self._random_ids()
        example = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if getattr(self.config, "type_vocab_size", 0) > 1:
            example["token_type_ids"] = torch.zeros_like(ids)
        return example


def weights_fingerprint(*modules: nn.Module) -> str:
    """Depends on the weights' values alone, because libraries rename them over time."""

    def checksum(weight: Tensor) -> int:
        return zlib.crc32(weight.detach().to("cpu", torch.float32).contiguous().numpy().data)

    checksums = sorted(checksum(weight) for module in modules for weight in module.parameters())
    return hashlib.sha256(repr(checksums).encode()).hexdigest()[:32]
