"""The commands that make an artifact."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from depthc.cli import options
from depthc.cli.arguments import given, label_map, model_and_settings, model_of, shapes_of
from depthc.errors import DepthcError

if TYPE_CHECKING:
    from depthc.runtime.model import CompiledModel


def compile_command(
    model: options.Model,
    output: options.Output,
    policy: Annotated[
        str | None, Option(help="A chain such as 0-3,5,(6-7)x2, a policy file or an artifact.")
    ] = None,
    any_path: Annotated[
        int | None,
        Option(metavar="RETURNS", help="Make the path an input, which may turn back this often."),
    ] = None,
    point: Annotated[
        int | None, Option(help="A point of --policy's curve; depthc inspect lists them.")
    ] = None,
    data: Annotated[
        Path | None, Option(help="Texts or images to fit gates on; no labels needed.")
    ] = None,
    holdout: Annotated[
        Path | None, Option(help="Texts to test the promise on; by default, part of --data.")
    ] = None,
    tune: Annotated[
        bool, Option("--tune", help="Train a copy of the model too: slower to fit, faster to run.")
    ] = False,
    curve: Annotated[
        Path | None, Option(help="An artifact whose curve to test on --data, in place of fitting.")
    ] = None,
    min_agreement: Annotated[
        float | None,
        Option(help="The share of answers that must stay the same.", show_default="0.98"),
    ] = None,
    max_drop: Annotated[
        float | None, Option(help="Instead, the most the metric may fall (0.01 is one point).")
    ] = None,
    metric: Annotated[
        str | None, Option(help="For --max-drop; by default, the task's usual one.")
    ] = None,
    confidence: Annotated[
        float | None, Option(help="How sure the promise must be.", show_default="0.95")
    ] = None,
    batch_size: Annotated[
        int | None, Option(min=1, help="The batch size to be faster at.", show_default="1")
    ] = None,
    costs: Annotated[
        Path | None,
        Option(help="A benchmark's JSON from the GPU, so that only gates that pay stay."),
    ] = None,
    precision: options.Precision = "fp32",
    target: options.Target = "onnxruntime",
    max_batch: options.MaxBatch = None,
    max_length: options.MaxLength = None,
    usual_length: options.UsualLength = None,
    threads: options.Threads = None,
    stack: options.Stack = None,
    text_columns: options.TextColumns = None,
    label_column: options.LabelColumn = None,
    labels: options.Labels = None,
    trust_remote_code: options.TrustRemoteCode = False,
    prompt: options.Prompt = None,
    choices: options.Choices = None,
    checkpoint_seconds: options.CheckpointSeconds = 120,
) -> None:
    """Fit gates to --data, or apply a --policy, and write an ONNX artifact."""
    from depthc.runtime.folders import check_replaceable

    for_a_gpu = target not in ("onnxruntime", "torch")
    fitting = given(
        holdout=holdout,
        tune=tune or None,
        curve=curve,
        min_agreement=min_agreement,
        max_drop=max_drop,
        metric=metric,
        confidence=confidence,
        batch_size=batch_size if data or not for_a_gpu else None,
        costs=costs,
        text_columns=text_columns,
        label_column=label_column,
        label_map=label_map(labels),
    )
    if len(given(data=data, policy=policy, any_path=any_path)) > 1:
        raise DepthcError("Give --data to fit a policy, or --policy or --any-path, not both.")
    if data is None and fitting:
        option = (
            next(iter(fitting)).replace("_", "-").replace("columns", "column").removesuffix("-map")
        )
        raise DepthcError(f"--{option} applies to fitting, which needs --data.")
    if min_agreement is not None and max_drop is not None:
        raise DepthcError("Give --min-agreement or --max-drop, not both.")
    if point is not None and policy is None:
        raise DepthcError("--point needs --policy, with an artifact that was fitted.")
    check_replaceable(output)

    from depthc import api
    from depthc.policies.rules import AnyPath

    with _checkpoints(output, checkpoint_seconds) as checkpoints:
        chosen: Any = policy if point is None else api.Policy.of(policy).at(point)
        if any_path is not None:
            chosen = AnyPath(any_path)
        if data is not None:
            chosen = api.Budget(data, checkpoints=checkpoints, **fitting)
        shapes = shapes_of(max_batch, max_length, usual_length, batch_size if for_a_gpu else None)
        built = given(
            target=target, precision=precision, stack=stack, threads=threads, shapes=shapes
        )
        _deliver(
            api.compile(model_of(model, trust_remote_code, prompt, choices), chosen, **built),
            output,
        )


def train_command(
    model: options.Model,
    output: options.Output,
    data: Annotated[Path, Option(help="Labelled texts; without labels, the model teaches.")],
    holdout: Annotated[
        Path | None, Option(help="Texts to measure on; by default, a tenth of --data.")
    ] = None,
    method: Annotated[
        str | None,
        Option(
            help="gates, half-gates, token-gates, top-tokens, merge, settle, loop, dense, "
            "truncate, shortgpt, angular, layerdrop, "
            "entropy, patience, reorder or parallel.",
            show_default="gates",
        ),
    ] = None,
    policy: Annotated[
        str | None, Option(help="In place of a method, a chain or a policy file to train.")
    ] = None,
    flops: Annotated[
        float | None,
        Option(
            help="The share of the FLOPs to aim for.", show_default="0.6; 0.8 for a language model"
        ),
    ] = None,
    penalty: Annotated[
        float | None, Option(help="Instead, λ: the loss's weight on the share of blocks run.")
    ] = None,
    backbone: Annotated[
        str | None, Option(help="frozen, lora or full.", show_default="the method's")
    ] = None,
    epochs: Annotated[float | None, Option(show_default="3; 1 for a language model")] = None,
    batch_size: Annotated[
        int | None, Option(help="Rows in a step, over all processes.", show_default="32; 4 windows")
    ] = None,
    window: Annotated[
        int | None, Option(help="For a language model, the tokens in a row.", show_default="256")
    ] = None,
    learning_rate: Annotated[
        float | None, Option(help="The backbone's.", show_default="2e-5; 2e-4 for lora")
    ] = None,
    gate_learning_rate: Annotated[
        float | None, Option(help="For gates and heads.", show_default="1e-4; 1e-3 for exits")
    ] = None,
    warmup: Annotated[
        float | None,
        Option(
            help="The share of the steps with the gates held open.",
            show_default="0.1; 0 for a language model",
        ),
    ] = None,
    pooling: Annotated[str, Option(help="What a gate reads: mean, cls or random.")] = "mean",
    gate_width: int = 64,
    soft_gates: Annotated[
        bool, Option("--soft-gates", help="Train with the sigmoid, not the hard decision.")
    ] = False,
    seed: int = 0,
    precision: options.Precision = "fp32",
    target: options.Target = "onnxruntime",
    max_batch: options.MaxBatch = None,
    max_length: options.MaxLength = None,
    usual_length: options.UsualLength = None,
    threads: options.Threads = None,
    stack: options.Stack = None,
    text_columns: options.TextColumns = None,
    label_column: options.LabelColumn = None,
    labels: options.Labels = None,
    trust_remote_code: options.TrustRemoteCode = False,
    prompt: options.Prompt = None,
    choices: options.Choices = None,
    checkpoint_seconds: options.CheckpointSeconds = 120,
    resume: options.Resume = None,
) -> None:
    """Train skip gates, or another method, with a copy of the model, and write an artifact."""
    chosen = dict(locals())

    from depthc import api
    from depthc.runtime.folders import check_replaceable

    check_replaceable(chosen.pop("output"))
    shapes = shapes_of(*map(chosen.pop, ("max_batch", "max_length", "usual_length")))
    with _checkpoints(output, *map(chosen.pop, ("checkpoint_seconds", "resume"))) as checkpoints:
        source, settings = model_and_settings(chosen)
        _deliver(api.train(source, checkpoints=checkpoints, shapes=shapes, **settings), output)


def export_command(
    model: options.Model,
    output: Annotated[Path, Option("--output", "-o", help="A new folder for the checkpoint.")],
    policy: Annotated[str, Option(help="A chain, or a policy file or artifact that holds one.")],
    stack: options.Stack = None,
) -> None:
    """Save a static chain as an ordinary transformers checkpoint."""
    from depthc import api

    api.export(model, policy, output, stack=stack)
    print(f"Saved to {output}")


def bundle_command(
    artifact: options.Artifact,
    output: Annotated[Path, Option("--output", "-o", help="A new folder for the bundle.")],
    data: Annotated[Path, Option(help="Inputs to draw samples from.")],
    baseline: Annotated[Path | None, Option(help="The dense artifact, to time beside it.")] = None,
    batch_sizes: Annotated[
        list[int] | None, Option("--batch-size", min=1, help="Repeatable.", show_default="1 and 8")
    ] = None,
    text_columns: options.TextColumns = None,
    label_column: options.LabelColumn = None,
) -> None:
    """Pack an artifact with the runtime and samples. `python3 FOLDER` verifies and times it."""
    from depthc.bundling import bundle

    more = given(batch_sizes=batch_sizes, text_columns=text_columns, label_column=label_column)
    bundle(artifact, data, output, baseline=baseline, **more)
    print(f"Saved to {output}. On the device, run: python3 {output.name}")


@contextlib.contextmanager
def _checkpoints(output: Path, seconds: float, resume: Path | None = None) -> Iterator[Any]:
    """Beside the artifact. This run's are removed only once that is saved."""
    from depthc.training.checkpoint import Checkpoints

    checkpoints = Checkpoints(f"{output.resolve()}.checkpoints", seconds, resume)
    yield checkpoints
    if leads():
        checkpoints.remove()


def _deliver(fast: CompiledModel, output: Path) -> None:
    from depthc.cli import display

    if leads():
        fast.save(output)
        display.show_report(fast.report)
        print(f"Saved to {output}")


def leads() -> bool:
    """Under a launcher every process runs the command, and the first one writes."""
    from torch import distributed

    return not (
        distributed.is_available() and distributed.is_initialized() and distributed.get_rank()
    )
