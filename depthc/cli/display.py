"""Results as text for a terminal."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from depthc.evaluation.wording import intervals_text
from depthc.runtime.plan import Step
from depthc.runtime.signature import Signature
from depthc.spans import format_blocks

_MODELS = ("compiled", "dense")


def show_plan(
    stack: str,
    block_count: int,
    signature: Signature,
    plan: Sequence[Step],
    tokens: int,
    generates: bool,
) -> None:
    tokens = min(tokens, signature.max_length or tokens)
    row = f"one row of {tokens} tokens" if signature.length_input else "one row"
    row = f"a token that is number {tokens} of its text" if generates else row
    print(f"{block_count} blocks in {stack}. Cost of each step for {row}:")
    table = new_table("step", "blocks", "MFLOPs", "gate MFLOPs")
    for step in plan:
        work = (step.cost.at(tokens, tokens) + step.token_cost * tokens) / 1e6
        gate = (step.gate_cost.at(tokens, tokens) + step.token_gate_cost * tokens) / 1e6
        blocks = f"{format_blocks(step.blocks)} {step.part or ''}".strip()
        table.add_row(step.op, blocks, f"{work:,.3f}", f"{gate:,.3f}" * (gate > 0))
    show_table(table)


def show_report(report: Mapping[str, Any]) -> None:
    print(report["program"])
    print(f"{report['precision']} on {report['target']}")
    for line in _findings(report).get("summary", ()):
        print(line)


def show_curve(report: Mapping[str, Any]) -> None:
    findings = _findings(report)
    if not findings.get("curve"):
        return
    metric = [findings["holdout"]["metric"]] if "metric" in findings["holdout"] else []
    table = new_table("point", "blocks", "agreement", *metric, "")
    for point in findings["curve"]:
        shares = [f"{point[name]:.2%}" for name in ("agreement", "score") if name in point]
        notes = [name for name in ("tuned", "passed") if point[name]]
        notes += ["chosen"] * (point["point"] == findings["point"])
        table.add_row(str(point["point"]), f"{point['mean_blocks']:.2f}", *shares, ", ".join(notes))
    print("Its curve, on the holdout. Compile another point with --policy DIR --point N.")
    show_table(table)


def _findings(report: Mapping[str, Any]) -> Mapping[str, Any]:
    return report.get("budget") or report.get("training") or {}


def show_bench(results: Mapping[str, Any]) -> None:
    table = new_table("", *(f"{name} {results['precision'][name]}" for name in _MODELS), "gain")

    def add(
        name: str, by_model: Mapping[str, Any], show: Callable[[Any], str], gain: str = ""
    ) -> None:
        table.add_row(name, *(show(by_model[model]) for model in _MODELS), gain)

    work, quality = results["work"], results["quality"]
    add("blocks a row", work, lambda w: f"{w['mean_blocks']:.2f}")
    ideal = f"{results['ideal_speedup']:.2f}x"
    add("MFLOPs a row", work, lambda w: f"{w['mean_flops'] / 1e6:,.1f}", ideal)
    add("peak memory, MB", results["peak_memory_bytes"], lambda size: f"{size / 1e6:,.0f}")
    if quality:
        add("agreement", quality, lambda q: f"{q['agreement']:.2%}")
        for metric in quality["dense"].get("scores", ()):
            add(metric, {name: q["scores"][metric] for name, q in quality.items()}, "{:.2%}".format)
    for timing in results["latency"]:
        table.add_section()
        batch = f"batch {timing['batch_size']}"
        add(f"{batch} p50, ms", timing, lambda t: spread_text(t["p50_ms"]))
        add(f"{batch} p95, ms", timing, lambda t: spread_text(t["p95_ms"]))
        if "single" in timing:
            table.add_row(f"{batch} p50 in one engine, ms", spread_text(timing["single"]["p50_ms"]))
        gain = f"{timing['speedup']['median']:.2f}x"
        add(f"{batch} rows/s", timing, lambda t: spread_text(t["rows_per_second"]), gain)
    show_table(table)
    _show_bench_notes(results)


def _show_bench_notes(results: Mapping[str, Any]) -> None:
    print(
        f"{results['rows']:,} rows, {results['truncated']} cut to the model's limit. "
        f"{machine_text(results['environment'])}\n"
        "The dense model has the same fusions and padding removal, so the gain is depth's alone."
    )
    if results["quality"]:
        print(intervals_text(results["quality"]["compiled"]))
        classes = [c for c in results["quality"]["compiled"]["classes"] if c["rows"]]
        if worst := min(classes, key=lambda c: c["agreement"], default=None):
            print(
                f"Lowest agreement in a class: {worst['agreement']:.1%} of the "
                f"{worst['rows']} rows of {worst['label']!r}."
            )
    show_promise(results)


def show_promise(results: Mapping[str, Any]) -> None:
    if promise := results["promise"]:
        print(f"Promise ({promise['statement']}) on this data: {promise['verdict']}.")


def machine_text(machine: Mapping[str, Any]) -> str:
    return (
        f"{machine['engine'] + '. ' if machine['engine'] else ''}"
        f"{machine['cpu']}, {machine['threads'] or machine['cores']} threads. "
        "Times are the median round's, with the range over rounds."
    )


def spread_text(figure: Mapping[str, float]) -> str:
    digits = 0 if figure["median"] >= 100 else 1 if figure["median"] >= 10 else 2
    median, low, high = (f"{figure[key]:.{digits}f}" for key in ("median", "low", "high"))
    return f"{median} ({low}-{high})"


def new_table(first: str, *others: str) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD)
    for name in others:
        table.add_column(name, justify="right")
    return table


def show_table(table: Table) -> None:
    Console(markup=False, highlight=False).print(table)
