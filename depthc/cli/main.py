"""The entry point, and the commands that read an artifact."""

from __future__ import annotations

import functools
import json
import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from depthc.cli import language, making, searching
from depthc.cli.options import Artifact, Engine, LabelColumn, Stack, Task, TextColumns, Threads
from depthc.errors import DepthcError

app = typer.Typer(
    help="Compile a transformer to spend depth only where an input needs it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

app.command("compile")(making.compile_command)
app.command("train")(making.train_command)
app.command("search")(searching.search_command)
app.command("bundle")(making.bundle_command)
app.command("export")(making.export_command)

_RUN_WINDOW = 512  # Rows that are sorted into batches, and printed, together.

_generating = functools.partial(Option, rich_help_panel="Generation")
_OPTIONS = {"max_new_tokens", "min_new_tokens", "do_sample", "temperature", "top_k", "top_p"}
_OPTIONS |= {"repetition_penalty", "seed", "stop_strings"}


@app.command("run")
def run_command(
    artifact: Artifact,
    texts: Annotated[list[str] | None, Argument(metavar="TEXT...", show_default=False)] = None,
    data: Annotated[Path | None, Option(help="A file of texts.")] = None,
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
    """Answer texts: one JSON line each, with its label, score and path, or its continuation."""
    options = {
        name: item for name, item in locals().items() if name in _OPTIONS and item is not None
    }

    from depthc.evaluation.data import Columns, read_examples
    from depthc.progress import track
    from depthc.runtime.language import LanguageModel
    from depthc.runtime.loader import load

    if (data is None) == (not texts):
        raise DepthcError("Give the texts as arguments, or a file as --data: one of the two.")
    examples = read_examples(data or texts, Columns(text_columns or (), label_column))
    fast = load(artifact, threads=threads, engine=engine, lowering=lowering)
    if isinstance(fast, LanguageModel):
        prompts = language.as_prompts([example.input for example in examples], chat, system)
        language.run(fast, prompts, batch_size, stream, options | {"path": path})
        return
    if options or chat or stream or system is not None:
        raise DepthcError(f"{artifact} does not generate text, so it takes no generation options.")
    starts = range(0, len(examples), _RUN_WINDOW)
    truncated = 0
    # On a terminal the answers themselves show the progress.
    for start in starts if len(starts) == 1 or sys.stdout.isatty() else track(starts, "Running"):
        window = [example.input for example in examples[start : start + _RUN_WINDOW]]
        for answer in fast.predict(window, batch_size, path=path):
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
        list[int] | None,
        Option(
            "--batch-size", min=1, help="Repeatable.", show_default="1 and 32; 1 and 8 to generate"
        ),
    ] = None,
    timed_rows: Annotated[
        int | None, Option(min=1, help="Rows to time.", show_default="256; 8 to generate")
    ] = None,
    task: Task = None,
    limit: Annotated[
        int | None, _generating(min=1, help="Questions or windows to draw.", show_default="all")
    ] = None,
    rounds: Annotated[int, Option(min=1, help="Times to repeat the timing.")] = 3,
    threads: Threads = None,
    engine: Engine = None,
    text_columns: TextColumns = None,
    label_column: LabelColumn = None,
) -> None:
    """Measure FLOPs, latency, memory and quality beside the dense model."""
    from depthc.evaluation.data import Columns, read_examples
    from depthc.runtime.language import LanguageModel
    from depthc.runtime.loader import load

    columns, fast = (
        Columns(text_columns or (), label_column),
        load(artifact, threads=threads, engine=engine),
    )

    from depthc import api
    from depthc.cli import display
    from depthc.evaluation.bench import Bench, Load
    from depthc.evaluation.language.bench import LanguageBench
    from depthc.evaluation.language.tasks import read_task

    bench: Bench | LanguageBench
    if isinstance(fast, LanguageModel):
        timing = Load(batch_sizes or (1, 8), timed_rows or 8, rounds, threads, engine)
        bench = LanguageBench(fast, read_task(data, fast, task, limit, columns), timing)
    elif task is None and limit is None:
        timing = Load(batch_sizes or (1, 32), timed_rows or 256, rounds, threads, engine)
        bench = Bench(fast, read_examples(data, columns), timing)
    else:
        raise DepthcError(f"--task and --limit are for language models, and {artifact} is not one.")
    if baseline is None:
        dense, original = api.dense_baselines(fast, threads, engine)
    else:
        dense = original = load(baseline, threads=threads, engine=engine)
    results = {"artifact": fast.manifest.identity, **bench.against(dense, original)}
    if as_json:
        print(json.dumps(results, indent=1))
    else:
        (language if isinstance(fast, LanguageModel) else display).show_bench(results)


@app.command("report")
def report_command(
    artifact: Artifact,
    benchmarks: Annotated[
        list[Path], Argument(metavar="BENCH_JSON...", help="From bench --json, or from a bundle.")
    ],
) -> None:
    """Print the artifact's report as HTML, with benchmarks from other machines joined to it."""
    from depthc.evaluation.report import joined_report

    sys.stdout.buffer.write(joined_report(artifact, benchmarks).encode())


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
            origin.stack,
            origin.block_count,
            manifest.signature,
            manifest.plan,
            tokens,
            bool(manifest.language),
        )
        report = json.loads((folder / REPORT_FILE).read_bytes())
        display.show_report(report)
        display.show_curve(report)
        return

    from depthc.backends.target import Target
    from depthc.passes.cache_attention import CacheAttention
    from depthc.sources import SourceModel

    program = CacheAttention()(SourceModel.of(subject).capture(None, stack))
    found, plan = program.origin, Target().plan(program)
    display.show_plan(
        found.stack, found.block_count, program.signature, plan, tokens, found.generates
    )
    print(program)


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        app(prog_name="depthc")
    except DepthcError as error:
        print(f"depthc: {error}", file=sys.stderr)
        sys.exit(2)
