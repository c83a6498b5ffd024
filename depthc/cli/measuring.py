"""The command that measures an artifact, and that a pipeline can gate on."""

from __future__ import annotations

import functools
import json
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from depthc.cli import language
from depthc.cli.arguments import label_map
from depthc.cli.options import (
    Artifact,
    Engine,
    LabelColumn,
    Labels,
    Task,
    TextColumns,
    Threads,
    TrustRemoteCode,
)
from depthc.errors import DepthcError

_generating = functools.partial(Option, rich_help_panel="Generation")


def bench_command(
    artifact: Artifact,
    data: Annotated[Path, Option(help="Inputs that fitted nothing; labels are optional.")],
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of tables.")] = False,
    baseline: Annotated[
        Path | None, Option(help="An artifact to compare with, in place of the source model.")
    ] = None,
    batch_sizes: Annotated[
        list[int] | None,
        Option(
            "--batch-size", min=1, help="Repeatable.", show_default="1, and 32 texts or 8 prompts"
        ),
    ] = None,
    timed_rows: Annotated[
        int | None,
        Option(min=1, help="Rows to time.", show_default="256; 64 images; 8 to generate"),
    ] = None,
    task: Task = None,
    limit: Annotated[
        int | None, _generating(min=1, help="Questions or windows to draw.", show_default="all")
    ] = None,
    max_latency_ms: Annotated[
        float | None,
        Option(
            min=0, help="Exit with 1 if every round's p95 is above this; for a step, to generate."
        ),
    ] = None,
    rounds: Annotated[int, Option(min=1, help="Times to repeat the timing.")] = 3,
    threads: Threads = None,
    engine: Engine = None,
    text_columns: TextColumns = None,
    label_column: LabelColumn = None,
    labels: Labels = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Measure FLOPs, latency, memory and quality beside the dense model.

    Exits with 1 if the data clearly breaks the artifact's promise, or --max-latency-ms.
    """
    from depthc.evaluation.data import Columns, read_examples
    from depthc.runtime.language import LanguageModel
    from depthc.runtime.loader import load

    columns = Columns(text_columns or (), label_column, label_map(labels))
    fast = load(artifact, threads=threads, engine=engine)
    if max_latency_ms is not None and not batch_sizes:  # One limit cannot suit two sizes.
        batch_sizes = [fast.report.get("budget", {}).get("batch_size", 1)]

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
        timing = Load(
            batch_sizes or _usual_sizes(fast.manifest.image),
            timed_rows or (64 if fast.manifest.image else 256),
            rounds,
            threads,
            engine,
        )
        bench = Bench(fast, read_examples(data, columns), timing)
    else:
        raise DepthcError(f"--task and --limit are for language models, and {artifact} is not one.")
    if baseline is None:
        dense, original = api.dense_baselines(fast, threads, engine, trust_remote_code)
    else:
        dense = original = load(baseline, threads=threads, engine=engine)
    results = {"artifact": fast.manifest.identity, **bench.against(dense, original)}
    results["failures"] = list(_failures(results, max_latency_ms))
    if as_json:
        print(json.dumps(results, indent=1))
    else:
        (language if isinstance(fast, LanguageModel) else display).show_bench(results)

    for failure in results["failures"]:
        print(f"depthc: {failure}", file=sys.stderr)
    if results["failures"]:
        raise Exit(1)


def _usual_sizes(image: Any) -> tuple[int, ...]:
    """Images that keep their shapes are large, and seldom share a batch."""
    return (1, 32) if image is None else (1, 16) if image.size or image.crop else (1,)


def _failures(results: Mapping[str, Any], max_latency_ms: float | None) -> Iterator[str]:
    """Only what chance cannot explain, so that a pipeline does not fail at random."""
    if (promise := results["promise"]) and promise["verdict"] == "broken":
        yield f"This data breaks the promise of {promise['statement']}."
    for timing in results["latency"] if max_latency_ms is not None else ():
        size = timing["batch_size"]
        if "decode" in timing:
            best = 1e3 * size / timing["decode"]["compiled"]["high"]
        else:
            best = timing["compiled"]["p95_ms"]["low"]
        if best > max_latency_ms:
            yield f"At batch {size} the best round took {best:.3g} ms, past {max_latency_ms:g}."
