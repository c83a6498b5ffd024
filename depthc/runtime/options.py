"""The options of `generate`. They have transformers' names and meanings."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass, fields
from typing import Any, Mapping

import numpy as np

from depthc.errors import InputError

DEFAULT_NEW_TOKENS = 20

# Options of transformers that we do not have, each with the value at which it does nothing.
_IDLE: dict[str, Any] = {
    **dict.fromkeys(["num_beams", "num_beam_groups", "num_return_sequences"], 1),
    **dict.fromkeys(["length_penalty", "typical_p", "encoder_repetition_penalty"], 1),
    **dict.fromkeys(["no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff"], 0),
    **dict.fromkeys(["output_scores", "output_attentions", "output_hidden_states"], False),
    "early_stopping": False,
}
_IDLE_WHEN_GREEDY = {"temperature": (0, 1), "top_k": (0, 1), "top_p": (1,), "min_p": (0,)}

# Settings in a model's generation_config that say how transformers runs, and not what comes out.
_PLUMBING = {"_from_model_config", "transformers_version", "bos_token_id", "use_cache"}
_PLUMBING |= {"cache_implementation", "output_attentions", "output_hidden_states"}


@dataclass(frozen=True)
class Options:
    max_new_tokens: int | None = None
    max_length: int | None = None
    min_new_tokens: int = 0
    min_length: int = 0
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    eos_token_id: Any = ()
    pad_token_id: int | None = None
    suppress_tokens: Any = ()
    stop_strings: Any = ()
    use_cache: bool = True

    @classmethod
    def of(cls, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> Options:
        """`defaults` are the model's own. Giving None for one switches it off."""
        known = [field.name for field in fields(cls)]
        lengths = {"max_new_tokens"} if given.get("max_length") is not None else set()
        merged = {**{k: v for k, v in defaults.items() if k not in _PLUMBING | lengths}, **given}
        merged = {name: item for name, item in merged.items() if item is not None}
        for name in sorted(merged.keys() - set(known)):
            if name not in _IDLE or merged.pop(name) != _IDLE[name]:
                whose = (
                    ""
                    if name in given
                    else f" The model's generation_config sets it; pass {name}=None to go without."
                )
                raise InputError(
                    f"generate does not support {name!r}.{whose} Its options are {known}."
                )
        options = cls(**merged)
        for name, idle in () if options.do_sample else _IDLE_WHEN_GREEDY.items():
            if given.get(name) not in (None, *idle):
                raise InputError(f"{name}={given[name]!r} has no effect unless do_sample=True.")
        return options

    def __post_init__(self) -> None:
        for name in ("min_new_tokens", "min_length", "top_k", "seed", "pad_token_id"):
            self._check(name, numbers.Integral, 0)
        for name in ("max_new_tokens", "max_length"):
            self._check(name, numbers.Integral, 1)
        self._check("temperature", numbers.Real, 1e-6 if self.do_sample else 0)
        self._check("repetition_penalty", numbers.Real, 1e-6)
        self._check("top_p", numbers.Real, 0, 1)
        self._check("min_p", numbers.Real, 0, 1)
        for name in ("eos_token_id", "suppress_tokens"):
            ids = np.ravel(getattr(self, name)).tolist()
            if not all(isinstance(token, int) and token >= 0 for token in ids):
                raise InputError(f"{name} must be token ids; found {getattr(self, name)!r}.")
            object.__setattr__(self, name, ids)
        stops = self.stop_strings
        stops = list(stops) if isinstance(stops, (list, tuple)) else [stops]
        if not all(isinstance(stop, str) and stop for stop in stops):
            raise InputError(f"stop_strings must be texts that are not empty; found {stops!r}.")
        object.__setattr__(self, "stop_strings", stops)

    def new_tokens(self, prompt_length: int) -> tuple[int, int]:
        """The least and the most."""
        most = self.max_new_tokens or DEFAULT_NEW_TOKENS
        if self.max_new_tokens is None and self.max_length is not None:
            most = self.max_length - prompt_length
            if most < 1:
                raise InputError(
                    f"max_length is {self.max_length}, and the prompt has {prompt_length} tokens "
                    "already. Give max_new_tokens."
                )
        least = max(self.min_new_tokens, self.min_length - prompt_length)
        if least > most:
            raise InputError(f"min_new_tokens is {least}, which is above max_new_tokens, {most}.")
        return least, most

    def _check(self, name: str, kind: Any, low: float, high: float = math.inf) -> None:
        found = getattr(self, name)
        if found is not None and not (isinstance(found, kind) and low <= found <= high):
            noun = "a whole number" if kind is numbers.Integral else "a number"
            span = "above 0" if 0 < low < 1 else f"from {low}" + f" to {high}" * (high < math.inf)
            raise InputError(f"{name} must be {noun} {span}; found {found!r}.")
