"""From the commands' options to the arguments of the Python interface."""

from __future__ import annotations

from typing import Any

from depthc.errors import DepthcError


def given(**settings: Any) -> dict[str, Any]:
    return {name: item for name, item in settings.items() if item is not None}


def model_of(
    model: str, trust_remote_code: bool, prompt: str | None = None, choices: list[str] | None = None
) -> Any:
    from depthc.prompted import Prompted
    from depthc.sources import Trusted

    model = Trusted(model) if trust_remote_code else model
    if (prompt is None) != (not choices):
        raise DepthcError("--prompt and --choice go together: give a --choice for each class.")
    # A shell has no easy way to type a line break.
    return Prompted(model, prompt.replace("\\n", "\n"), choices) if prompt and choices else model


def model_and_settings(options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """For a command whose other options have the names of its function's arguments."""
    settings = given(**options | {"labels": None, "label_map": label_map(options["labels"])})
    names = ("model", "trust_remote_code", "prompt", "choices")
    return model_of(*(settings.pop(name, None) for name in names)), settings


def shapes_of(
    max_batch: int | None, max_length: int | None, length: int | None, batch: int | None = None
) -> Any:
    from depthc.backends.staged.shapes import Shapes

    sizes = given(max_batch=max_batch, max_length=max_length, length=length, batch=batch)
    return Shapes(**sizes) if sizes else None


def label_map(labels: list[str] | None) -> dict[str, str] | None:
    for label in (label for label in labels or () if "=" not in label):
        raise DepthcError(f"--label takes NAME=CLASS, as in good=POSITIVE; found {label!r}.")
    return dict(label.rsplit("=", 1) for label in labels) if labels else None
