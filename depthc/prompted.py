"""A language model that answers one fixed question about each text, as a classifier does."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from depthc.errors import CaptureError
from depthc.runtime.manifest import Question
from depthc.sources import Model, SourceModel


class Prompted(nn.Module):
    """Its logits are those of each choice's first token, as the prompt's next.

    Args:
        model: A causal language model: an nn.Module, a hub name or a folder.
        prompt: A text in which {text} stands for the row, and {text_pair} for a pair's second.
        choices: The classes' names, in the order of their labels.
    """

    main_input_name = "input_ids"

    def __init__(
        self, model: Model, prompt: str, choices: Sequence[str], *, processor: Any = None
    ) -> None:
        super().__init__()
        source = SourceModel.of(model, processor, reads_data=True)
        whole: Any = source.module
        if not source.is_causal or source.processor is None:
            raise CaptureError(
                "A prompt needs a causal language model, and its tokenizer (pass processor=)."
            )
        if "{text}" not in prompt:
            raise CaptureError(f"The prompt {prompt!r} has no {{text}} to stand for each row.")
        self.question = Question(prompt.rstrip(" "), list(choices))
        self.processor, self.name_or_path = source.processor, source.name
        shared = {
            id(weight): weight for weight in itertools.chain(whole.parameters(), whole.buffers())
        }
        self.model = copy.deepcopy(whole, shared)
        self.model.set_output_embeddings(_rows_of(whole.get_output_embeddings(), self._tokens()))
        self.config = copy.deepcopy(whole.config)
        self.config.id2label = {index: choice.strip() for index, choice in enumerate(choices)}

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> dict[str, Tensor]:
        counted = attention_mask.cumsum(1)
        inputs = {"attention_mask": attention_mask, "position_ids": (counted - 1).clamp(min=0)}
        logits = self.model(input_ids, **inputs, use_cache=False, return_dict=True).logits
        is_last = attention_mask * (counted == attention_mask.sum(1, keepdim=True))
        return {"logits": (is_last.unsqueeze(1).to(logits.dtype) @ logits).flatten(1)}

    def _tokens(self) -> list[int]:
        prompt, choices = self.question.prompt, self.question.choices
        space = "" if prompt[-1].isspace() else " "
        start = len(self.processor(prompt)["input_ids"])
        texts = [prompt + space + choice.strip() for choice in choices]
        firsts = [self.processor(text)["input_ids"][start : start + 1] for text in texts]
        tokens = list(itertools.chain(*firsts))
        if len(set(tokens)) < max(2, len(choices)):
            raise CaptureError(
                f"Expected two or more choices, each starting with a token of its own; found "
                f"{choices}. Choose other words."
            )
        return tokens


def _rows_of(head: nn.Linear, tokens: list[int]) -> nn.Linear:
    narrow = nn.Linear(head.in_features, len(tokens), head.bias is not None, device="meta")
    with torch.no_grad():
        narrow.load_state_dict({k: v[tokens] for k, v in head.state_dict().items()}, assign=True)
    return narrow
