"""The model that the user named, with what transformers knows about calling it."""

from __future__ import annotations

import functools
import hashlib
import inspect
import math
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
from depthc.compiler.graphs import example_shape
from depthc.compiler.program import Program
from depthc.errors import CaptureError
from depthc.passes.cache_attention import final_signature
from depthc.progress import say
from depthc.runtime.images import ImageEncoder
from depthc.runtime.manifest import Language, Question, TextSettings
from depthc.runtime.tasks import Task
from depthc.runtime.text import TEXT_INPUTS, TextEncoder
from depthc.sources.causal import capture_for_a_cache, describe_language, is_causal
from depthc.sources.images import example_images, image_encoder, is_image_processor, keeps_shapes
from depthc.sources.loading import load_image_processor, load_model, load_tokenizer
from depthc.sources.outputs import Finish, task_of
from depthc.sources.pooling import Pooling, read_pooling

Model = nn.Module | str | os.PathLike[str]

_EXAMPLE_LENGTH, _USUAL_IMAGE_SIZE = 8, 224
_PROCESSORS = {"input_ids": load_tokenizer, "pixel_values": load_image_processor}
_PLAIN_CALL = {"return_dict": True, "output_hidden_states": False, "output_attentions": False}


class Trusted(str):
    """The name of a model whose own code the user has agreed to run."""


@dataclass
class SourceModel:
    module: nn.Module
    processor: Any = None
    pooling: Pooling | None = None

    @classmethod
    def of(cls, model: Model, processor: Any = None, *, reads_data: bool = False) -> SourceModel:
        """A name brings its own processor and pooling. So does an object, if data must be read."""
        named, trusted = isinstance(model, str | os.PathLike), isinstance(model, Trusted)
        module = load_model(str(model), trusted) if named else model
        if not isinstance(module, nn.Module):
            raise CaptureError(
                f"The model is a {type(model).__name__}; expected an nn.Module, a hub name or "
                "a folder."
            )
        source = cls(module, getattr(processor, "image_processor", processor))
        if processor is None and source.question:
            source.processor = processor = module.processor
        main_input = getattr(module, "main_input_name", "")
        if source.name and (named or reads_data or processor is not None):
            if processor is None and main_input in _PROCESSORS:
                source.processor = _PROCESSORS[main_input](source.name, trusted)
            if main_input == "input_ids" and getattr(module, "base_model", None) is module:
                source.pooling = read_pooling(source.name)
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

    def encoder(self, program: Program) -> TextEncoder | ImageEncoder | None:
        """None unless there is a processor, and it makes all of the program's inputs."""
        if is_image_processor(self.processor):
            _, *sizes = example_shape(program.stream_at(0))
            tokens = math.prod(sizes[1:] if len(sizes) > 2 else sizes[:1])
            return image_encoder(self.processor, program.signature, tokens)
        tokenizer = getattr(self.processor, "backend_tokenizer", None)
        signature = final_signature(program)
        if tokenizer is None or any(spec.name not in TEXT_INPUTS for spec in signature.inputs):
            return None
        # A tokenizer with no limit reports a huge one.
        limits = [signature.max_length, self.processor.model_max_length]
        limits += [self.pooling.max_length] if self.pooling else []
        limit = min((n for n in limits if n is not None and n < 2**31), default=None)
        pad_ids = [self.processor.pad_token_id, getattr(self.config, "pad_token_id", None), 0]
        pad_id = next(n for n in pad_ids if n is not None)
        settings = TextSettings(limit, pad_id, self.processor.truncation_side)
        if self.question:  # The end of a prompt is what asks.
            settings = replace(settings, cut_side="left", template=self.question.prompt)
        return TextEncoder(tokenizer.to_str(), settings, signature)

    def task(self, program: Program) -> Task | None:
        return task_of(program, self.config, self.processor)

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
        fills = {"attention_mask": 1, "token_type_ids": 0, "pixel_mask": 1}
        return Conventions(
            options,
            fills,
            self._max_length() if self.module.main_input_name == "input_ids" else None,
            ignored,
            free_sides=is_image_processor(self.processor) and keeps_shapes(self.processor),
            pad_id=self.config.pad_token_id if self._has_a_decoder else None,
            finish=Finish(self.pooling),
        )

    @property
    def _has_a_decoder(self) -> bool:
        """That reads the same text, and ends on its last token."""
        is_text = getattr(self.module, "main_input_name", None) == "input_ids"
        return is_text and getattr(self.config, "is_encoder_decoder", False)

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
        if is_image_processor(self.processor):
            return example_images(self.processor)
        if main_input == "pixel_values":
            size = getattr(self.config, "image_size", _USUAL_IMAGE_SIZE)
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
        if self._has_a_decoder:
            ids[:, -1] = self.config.eos_token_id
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
