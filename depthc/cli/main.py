"""The entry point, and the commands that read an artifact."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from depthc.cli import making, measuring, running, searching
from depthc.cli.arguments import model_of
from depthc.cli.options import (
    Artifact,
    Stack,
    TrustRemoteCode,
)
from depthc.errors import DepthcError

app = typer.Typer(
    help="Compile a transformer to spend depth only where an input needs it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

app.command("compile")(making.compile_command)
app.command("run")(running.run_command)
app.command("bench")(measuring.bench_command)
app.command("train")(making.train_command)
app.command("search")(searching.search_command)
app.command("bundle")(making.bundle_command)
app.command("export")(making.export_command)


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
    trust_remote_code: TrustRemoteCode = False,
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
            manifest.image.tokens if manifest.image else tokens,
            bool(manifest.language),
        )
        report = json.loads((folder / REPORT_FILE).read_bytes())
        display.show_report(report)
        display.show_curve(report)
        return

    from depthc.backends.target import Target
    from depthc.passes.cache_attention import CacheAttention
    from depthc.sources import SourceModel

    program = CacheAttention()(
        SourceModel.of(model_of(subject, trust_remote_code)).capture(None, stack)
    )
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
