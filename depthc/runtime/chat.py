"""Turns a conversation into a prompt, with the model's own template."""

from __future__ import annotations

import json
import time
from typing import Any, Mapping, Sequence

from depthc.errors import InputError, summary_of
from depthc.runtime.manifest import Language

Chat = Sequence[Mapping[str, Any]]  # Messages, each with a "role" and a "content".


def render_chat(language: Language, chat: Chat) -> str:
    """The template comes with the artifact, so it runs in Jinja's sandbox."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment  # Only chat needs it.

    if language.chat_template is None:
        raise InputError("The model's tokenizer has no chat template. Give it plain text.")
    if not chat or not all(isinstance(m, Mapping) and {"role", "content"} <= set(m) for m in chat):
        raise InputError("A chat is a list of messages, each a dict with 'role' and 'content'.")
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda x, **how: json.dumps(x, **{"ensure_ascii": False, **how})
    helpers = {"raise_exception": _refuse, "strftime_now": time.strftime}
    try:
        template = environment.from_string(language.chat_template, helpers)
        return template.render(language.special_tokens, messages=chat, add_generation_prompt=True)
    except Exception as error:
        raise InputError(
            f"The chat template refuses these messages ({summary_of(error)})."
        ) from error


def _refuse(reason: str) -> None:
    raise ValueError(reason)
