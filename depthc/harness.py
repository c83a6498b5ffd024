"""Lets lm-eval score an artifact.

python -m depthc.harness --model depthc --model_args path=DIR --tasks arc_easy
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from lm_eval.api.model import LM
from lm_eval.api.registry import register_model

from depthc.errors import ArtifactError, InputError
from depthc.evaluation.language.likelihood import Request, encode_pair
from depthc.evaluation.language.tasks import scorer
from depthc.progress import track
from depthc.runtime.chat import render_chat
from depthc.runtime.language import LanguageModel
from depthc.runtime.loader import load

_NEW_TOKENS, _WINDOW = 256, 2048


@register_model("depthc")
class DepthcLM(LM):
    """As in lm-eval's own models, a prompt that is too long loses its start."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        threads: int | None = None,
        batch_size: Any = None,  # lm-eval passes these three to every model.
        max_batch_size: Any = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        model = load(path, threads=threads)
        if not isinstance(model, LanguageModel):
            raise ArtifactError(f"{path} is not a language model that generates.")
        self.model = model
        self.limit = model.manifest.signature.max_length or _WINDOW
        ends = model.options({}).eos_token_id
        self.start = model.encoder.start_tokens or ends[:1] or [0]  # Stands for an empty prompt.

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        pairs = [self._within_limit(*self._encode(*request.args)) for request in requests]
        scored = scorer(self.model)(pairs)
        return [
            (s.log_probabilities.sum().item(), (s.picks == s.tokens).all().item()) for s in scored
        ]

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        size, totals = min(self.limit, _WINDOW), []
        for request in requests:
            ids = self.start + self.model.encoder.whole(request.args[0], special_tokens=False)
            starts = range(len(self.start), len(ids), size)
            pairs = [self._within_limit(ids[:at], ids[at : at + size], size) for at in starts]
            totals.append(sum(s.log_probabilities.sum().item() for s in scorer(self.model)(pairs)))
        return totals

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        return [self._generate(*request.args) for request in track(requests, "Generating")]

    @property
    def tokenizer_name(self) -> str:
        return self.model.manifest.source.fingerprint

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
        if not add_generation_prompt:
            raise InputError(
                "Tasks that start the assistant's turn (gen_prefix) are not supported."
            )
        return render_chat(self.model.language, chat_history)

    def _encode(self, prompt: str, continuation: str) -> Request:
        if prompt.strip():
            return encode_pair(self.model.encoder, prompt, continuation)
        return self.start, self.model.encoder.whole(prompt + continuation, special_tokens=False)

    def _within_limit(self, prompt: Any, continuation: Any, limit: int | None = None) -> Request:
        return prompt[-max(1, (limit or self.limit) + 1 - len(continuation)) :], continuation

    def _generate(self, prompt: str, settings: dict[str, Any]) -> str:
        options = {"do_sample": False, **settings}
        options["stop_strings"] = options.pop("until", None)
        most = options.setdefault("max_new_tokens", options.pop("max_gen_toks", _NEW_TOKENS))
        ids = self.model.encoder.whole(prompt)[-max(1, self.limit - most) :] or self.start
        (row,) = self.model.decoding([ids], self.model.options(options), with_text=True).finish()
        return row.text


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
