"""The commands and their options."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from depthc.errors import DepthcError

app = typer.Typer(
    help="Compile a transformer to spend depth only where an input needs it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Artifact = Annotated[Path, Argument(metavar="DIR", help="A compiled artifact.")]
TextColumns = Annotated[
    list[str] | None, Option("--text-column", help="The column of text; twice for a pair.")
]
LabelColumn = Annotated[str | None, Option(help="The column of labels.")]
Threads = Annotated[int | None, Option(min=1, help="Threads to run on; by default, all cores.")]
Stack = Annotated[str | None, Option(help="Which list of blocks, if the model has several.")]

_RUN_WINDOW = 512  # Rows that are sorted into batches, and printed, together.


@app.command("compile")
def compile_command(
    model: Annotated[str, Argument(metavar="MODEL", help="A hub name or a folder.")],
    output: Annotated[Path, Option("--output", "-o", help="The artifact's folder.")],
    policy: Annotated[
        str | None, Option(help="A chain such as 0-3,5,(6-7)x2, or a policy file.")
    ] = None,
    data: Annotated[Path | None, Option(help="Texts to fit gates on; no labels needed.")] = None,
    holdout: Annotated[
        Path | None, Option(help="Texts to test the promise on; by default, part of --data.")
    ] = None,
    min_agreement: Annotated[
        float | None,
        Option(help="The share of answers that must stay the same.", show_default="0.98"),
    ] = None,
    max_drop: Annotated[
        float | None, Option(help="Instead, the most the metric may fall (0.01 is one point).")
    ] = None,
    confidence: Annotated[
        float | None, Option(help="How sure the promise must be.", show_default="0.95")
    ] = None,
    batch_size: Annotated[
        int | None, Option(min=1, help="The batch size to be faster at.", show_default="1")
    ] = None,
    precision: Annotated[str, Option(help="fp32 or int8.")] = "fp32",
    target: Annotated[str, Option(help="onnxruntime or torch.")] = "onnxruntime",
    threads: Threads = None,
    stack: Stack = None,
    text_columns: TextColumns = None,
    label_column: LabelColumn = None,
) -> None:
    """Fit gates to --data, or apply a --policy, and write an ONNX artifact."""
    from depthc.runtime.folders import check_replaceable

    settings = {
        "holdout": holdout,
        "min_agreement": min_agreement,
        "max_drop": max_drop,
        "confidence": confidence,
        "batch_size": batch_size,
        "text_columns": text_columns,
        "label_column": label_column,
    }
    fitting = {name: item for name, item in settings.items() if item is not None}
    if data is not None and policy is not None:
        raise DepthcError("Give --data to fit a policy, or --policy to apply one, not both.")
    if data is None and fitting:
        option = next(iter(fitting)).replace("_", "-").removesuffix("s")
        raise DepthcError(f"--{option} applies to fitting, which needs --data.")
    if min_agreement is not None and max_drop is not None:
        raise DepthcError("Give --min-agreement or --max-drop, not both.")
    check_replaceable(output)

    from depthc import api
    from depthc.cli import display

    chosen = policy if data is None else api.Budget(data, **fitting)  # type: ignore[arg-type]
    fast = api.compile(
        model, chosen, target=target, precision=precision, stack=stack, threads=threads
    )
    fast.save(output)
    display.show_report(fast.report)
    print(f"Saved to {output}")


@app.command("run")
def run_command(
    artifact: Artifact,
    texts: Annotated[list[str] | None, Argument(metavar="TEXT...", show_default=False)] = None,
    data: Annotated[Path | None, Option(help="A file of texts.")] = None,
    batch_size: Annotated[int, Option(min=1)] = 32,
    threads: Threads = None,
    text_columns: TextColumns = None,
    label_column: LabelColumn = None,
) -> None:
    """Answer texts: one JSON line each, with its label, score and path."""
    from depthc.evaluation.data import Columns, read_examples
    from depthc.progress import track
    from depthc.runtime.model import load

    if (data is None) == (not texts):
        raise DepthcError("Give the texts as arguments, or a file as --data: one of the two.")
    examples = read_examples(data or texts, Columns(text_columns or (), label_column))
    fast = load(artifact, threads=threads)
    starts = range(0, len(examples), _RUN_WINDOW)
    truncated = 0
    # On a terminal the answers themselves show the progress.
    for start in starts if len(starts) == 1 or sys.stdout.isatty() else track(starts, "Running"):
        window = [example.text for example in examples[start : start + _RUN_WINDOW]]
        for answer in fast.predict(window, batch_size):
            truncated += "truncated" in answer
            print(json.dumps(answer))
    if truncated:
        limit = fast.encoder.settings.max_length
        print(f"{truncated} of {len(examples)} texts were cut to {limit} tokens.", file=sys.stderr)


@app.command("bench")
def bench_command(
    artifact: Artifact,
    data: Annotated[Path, Option(help="Texts that fitted nothing; labels are optional.")],
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of tables.")] = False,
    baseline: Annotated[
        Path | None, Option(help="An artifact to compare with, in place of the source model.")
    ] = None,
    batch_sizes: Annotated[
        list[int] | None, Option("--batch-size", min=1, help="Repeatable.", show_default="1 and 32")
    ] = None,
    timed_rows: Annotated[int, Option(min=1, help="Rows to draw for timing.")] = 256,
    rounds: Annotated[int, Option(min=1, help="Times to repeat the timing.")] = 3,
    threads: Threads = None,
    text_columns: TextColumns = None,
    label_column: LabelColumn = None,
) -> None:
    """Measure FLOPs, latency, memory and quality beside the dense model."""
    from depthc.evaluation.data import Columns, read_examples
    from depthc.runtime.model import load

    examples = read_examples(data, Columns(text_columns or (), label_column))
    fast = load(artifact, threads=threads)

    from depthc import api
    from depthc.cli import display
    from depthc.evaluation.bench import Bench, Load

    bench = Bench(fast, examples, Load(batch_sizes or (1, 32), timed_rows, rounds, threads))
    if baseline is None:
        dense, original = api.dense_baselines(fast, threads)
    else:
        dense = original = load(baseline, threads=threads)
    results = bench.against(dense, original)
    if as_json:
        print(json.dumps(results, indent=1))
    else:
        display.show_bench(results)


@app.command("inspect")
def inspect_command(
    subject: Annotated[str, Argument(metavar="MODEL|DIR", help="A model or an artifact.")],
    stack: Stack = None,
    tokens: Annotated[int, Option(min=1, help="The row length to give costs for.")] = 128,
) -> None:
    """Show the blocks found, their cost and the program."""
    from depthc.cli import display
    from depthc.runtime.manifest import MANIFEST_FILE, MODEL_FILE, REPORT_FILE, Manifest

    folder = Path(subject)
    if (folder / MANIFEST_FILE).exists() or (folder / MODEL_FILE).exists():
        manifest = Manifest.read(folder)
        manifest.check_files(folder)
        origin = manifest.source
        display.show_plan(
            origin.stack, origin.block_count, manifest.signature, manifest.plan, tokens
        )
        display.show_report(json.loads((folder / REPORT_FILE).read_bytes()))
        return

    from depthc.backends.target import Target
    from depthc.sources import SourceModel

    program = SourceModel.of(subject).capture(None, stack)
    found, plan = program.origin, Target().plan(program)
    display.show_plan(found.stack, found.block_count, program.signature, plan, tokens)
    print(program)


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        app(prog_name="depthc")
    except DepthcError as error:
        print(f"depthc: {error}", file=sys.stderr)
        sys.exit(2)
