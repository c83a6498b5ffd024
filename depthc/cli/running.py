"""The command that answers inputs."""

from __future__ import annotations

import functools
import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from depthc.cli import language
from depthc.cli.options import (
    Artifact,
    Engine,
    LabelColumn,
    TextColumns,
    Threads,
)
from depthc.errors import DepthcError, InputError

_TEXT_WINDOW, _IMAGE_WINDOW = 512, 32  # Rows that are sorted into batches, and printed, together.

_generating = functools.partial(Option, rich_help_panel="Generation")
_OPTIONS = {"max_new_tokens", "min_new_tokens", "do_sample", "temperature", "top_k", "top_p"}
_OPTIONS |= {"repetition_penalty", "seed", "stop_strings"}


def run_command(
    artifact: Artifact,
    texts: Annotated[list[str] | None, Argument(metavar="TEXT...", show_default=False)] = None,
    data: Annotated[Path | None, Option(help="A file of inputs, or a folder of images.")] = None,
    batch_size: Annotated[int, Option(min=1)] = 32,
    path: Annotated[
        str | None, Option(help="A chain, for an artifact made with --any-path.")
    ] = None,
    threads: Threads = None,
    engine: Engine = None,
    lowering: Annotated[
        str, Option(help="For TensorRT: staged, or single for one row.")
    ] = "staged",
    text_columns: TextColumns = None,
    label_column: LabelColumn = None,
    chat: Annotated[
        bool, _generating("--chat", help="Send each text as a user's message.")
    ] = False,
    system: Annotated[str | None, _generating(help="A system message; implies --chat.")] = None,
    stream: Annotated[bool, _generating("--stream", help="Print plain text as it comes.")] = False,
    max_new_tokens: Annotated[int | None, _generating(show_default="the model's, or 20")] = None,
    min_new_tokens: Annotated[int | None, _generating()] = None,
    do_sample: Annotated[
        bool | None, _generating("--sample/--greedy", show_default="the model's")
    ] = None,
    temperature: Annotated[float | None, _generating()] = None,
    top_k: Annotated[int | None, _generating()] = None,
    top_p: Annotated[float | None, _generating()] = None,
    repetition_penalty: Annotated[float | None, _generating()] = None,
    seed: Annotated[int | None, _generating()] = None,
    stop_strings: Annotated[
        list[str] | None, _generating("--stop", help="Text to stop at; repeatable.")
    ] = None,
) -> None:
    """Answer texts or image files: one JSON line each, with the answer and its path."""
    options = {
        name: item for name, item in locals().items() if name in _OPTIONS and item is not None
    }

    from depthc.evaluation.data import Columns, each_example
    from depthc.runtime.language import LanguageModel
    from depthc.runtime.loader import load

    if (data is None) == (not texts):
        raise DepthcError("Give the texts as arguments, or a file as --data: one of the two.")
    read = functools.partial(each_example, data or texts, Columns(text_columns or (), label_column))
    count = sum(1 for _ in read())  # So that a bad row is refused before any work.
    fast = load(artifact, threads=threads, engine=engine, lowering=lowering)
    if isinstance(fast, LanguageModel):
        prompts = language.as_prompts([example.input for example in read()], chat, system)
        language.run(fast, prompts, batch_size, stream, options | {"path": path})
    elif options or chat or stream or system is not None:
        raise DepthcError(f"{artifact} does not generate text, so it takes no generation options.")
    elif texts and (fast.manifest.task or {}).get("kind") == "Answerer":
        if len(texts) != 2:
            raise DepthcError("This model takes two texts: a question, and then its context.")
        _answer(fast, each_example([texts]), 1, batch_size, path)
    else:
        _answer(fast, read(), count, batch_size, path)


def _answer(fast: Any, examples: Iterator[Any], count: int, size: int, path: str | None) -> None:
    """A window at a time, so that memory does not grow with the file."""
    from depthc.evaluation.encoding import encode_examples
    from depthc.progress import track

    rows = max(size, _IMAGE_WINDOW if fast.manifest.image else _TEXT_WINDOW)
    windows, truncated = range(0, count, rows), 0
    # On a terminal the answers themselves show the progress.
    for _ in windows if len(windows) == 1 or sys.stdout.isatty() else track(windows, "Running"):
        window = list(itertools.islice(examples, rows))
        try:
            answers = fast.predict([example.input for example in window], size, path=path)
        except InputError:
            encode_examples(fast.task.suited(window[0].input), fast.encoder, window)  # Names it.
            raise
        for example, answer in zip(window, answers, strict=True):
            truncated += "truncated" in answer
            is_file = fast.manifest.image and isinstance(example.input, str | Path)
            print(json.dumps({"file": str(example.input), **answer} if is_file else answer))
    if truncated:
        limit = fast.encoder.settings.max_length
        print(f"{truncated} of {count} texts were cut to {limit} tokens.", file=sys.stderr)
