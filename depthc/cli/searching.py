"""The search command."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

from depthc.cli import options
from depthc.cli.arguments import model_and_settings
from depthc.cli.making import leads


def search_command(
    model: options.Model,
    output: Annotated[Path, Option("--output", "-o", help="The same command resumes in it.")],
    data: Annotated[Path, Option(help="Questions or texts; the answer key is optional.")],
    holdout: Annotated[
        Path | None, Option(help="Inputs to test on; by default, a third of --data.")
    ] = None,
    simulations: Annotated[
        int | None,
        Option(help="Paths to try, for the search and each control.", show_default="200"),
    ] = None,
    method: Annotated[str, Option(help="chain-of-layers or dr-llm.")] = "chain-of-layers",
    space: Annotated[str, Option(help="The edits: joint, skip or repeat.")] = "joint",
    scope: Annotated[str, Option(help="A path for each input, or for the dataset.")] = "input",
    reward: Annotated[
        str | None,
        Option(
            help="answer-key, agreement, confidence or self-consistency.",
            show_default="the key, or without one agreement",
        ),
    ] = None,
    task: options.Task = None,
    limit: Annotated[
        int | None, Option(help="Inputs to draw, to search and to hold out.", show_default="all")
    ] = None,
    controls: Annotated[bool, Option(help="Run random edits and sampling too.")] = True,
    routers: Annotated[
        bool | None, Option(help="Train and compile routers.", show_default="for dr-llm")
    ] = None,
    memory_mb: Annotated[float, Option(help="The cap on kept hidden states.")] = 2000,
    max_length: Annotated[int | None, Option(show_default="twice the blocks")] = None,
    exploration: Annotated[float | None, Option(help="c.", show_default="1.41")] = None,
    length_weight: Annotated[float | None, Option(help="λ.", show_default="5")] = None,
    length_penalty: Annotated[float, Option(help="Taken off a reward, for all blocks.")] = 0,
    random_child: Annotated[float, Option(help="The chance of a random new child.")] = 0.1,
    seed: int = 0,
    precision: options.Precision = "fp32",
    threads: options.Threads = None,
    stack: options.Stack = None,
    text_columns: options.TextColumns = None,
    label_column: options.LabelColumn = None,
    labels: options.Labels = None,
    trust_remote_code: options.TrustRemoteCode = False,
    prompt: options.Prompt = None,
    choices: options.Choices = None,
) -> None:
    """Search for paths that skip and repeat blocks, beside controls with the same budget."""
    source, settings = model_and_settings(dict(locals()))

    from depthc import api

    result = api.search(source, **settings)
    if leads():
        print(f"{result}\nSaved to {output}")
