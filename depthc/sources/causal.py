"""What is particular to the causal language models of transformers."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from depthc.compiler.graphs import dims, results
from depthc.compiler.program import Program
from depthc.passes.cache_attention import check_cacheable
from depthc.runtime.manifest import Language


def is_causal(model: Any) -> bool:
    """Whether it generates, with no encoder, and can be told its tokens' positions."""
    if not isinstance(model, transformers.GenerationMixin) or model.config.is_encoder_decoder:
        return False
    return "position_ids" in inspect.signature(model.forward).parameters


def capture_for_a_cache(
    model: nn.Module, ids: Tensor, capture_on: Callable[[Mapping[str, Tensor]], Program]
) -> Program:
    ones = torch.ones_like(ids)
    example = {"input_ids": ids, "attention_mask": ones, "position_ids": ones.cumsum(1) - 1}
    with _whole_kernels(model):
        program = capture_on(example)
    origin = replace(program.origin, generates=True)
    program = Program(origin, program.embed, program.body, program.head)
    check_cacheable(program)
    return program


def describe_language(model: Any, tokenizer: Any, program: Program) -> Language:
    template = getattr(tokenizer, "chat_template", None)
    special = getattr(tokenizer, "special_tokens_map", {})
    return Language(
        vocabulary=dims(results(program.head.piece.graph)[0])[-1],
        defaults=model.generation_config.to_diff_dict(),
        routes_by_prompt=program.routes_by_prompt,
        chat_template=template.get("default") if isinstance(template, dict) else template,
        special_tokens={name: text for name, text in special.items() if isinstance(text, str)},
    )


@contextlib.contextmanager
def _whole_kernels(model: Any) -> Iterator[None]:
    """For a while, attention and experts are each one call, which the graph then shows."""
    config = model.config
    wanted = {"_experts_implementation": "grouped_mm"} if _has_experts(model) else {}
    # The fused attention leaves out a cap on the scores, so that would be another model.
    if model._supports_sdpa and not getattr(config, "attn_logit_softcapping", None):
        wanted["_attn_implementation"] = "sdpa"
    before = {name: getattr(config, name) for name in wanted}
    try:
        for name, kind in wanted.items():
            setattr(config, name, kind)
        yield
    finally:
        for name, kind in before.items():
            setattr(config, name, kind)


def _has_experts(model: nn.Module) -> bool:
    return any(name.endswith("experts") for name, _ in model.named_modules())
