"""What `run` and `bench` print for a language model."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from depthc.errors import DepthcError

if TYPE_CHECKING:
    from depthc.runtime.language import LanguageModel, Prompt

_MODELS = ("compiled", "dense")
_FIGURES = {"perplexity": "{:.2f}", "accuracy": "{:.2%}", "accuracy_by_length": "{:.2%}"}


def as_prompts(texts: Sequence[Any], chat: bool, system: str | None) -> list[Prompt]:
    if not chat and system is None:
        return list(texts)
    opening = [] if system is None else [{"role": "system", "content": system}]
    return [[*opening, {"role": "user", "content": text}] if text else "" for text in texts]


def run(
    fast: LanguageModel,
    prompts: Sequence[Prompt],
    batch_size: int,
    stream: bool,
    options: dict[str, Any],
) -> None:
    """Asking for any way of sampling asks for sampling."""
    if options.get("temperature") == 0:
        options.setdefault("do_sample", False)
    if options.keys() & {"temperature", "top_k", "top_p"}:
        options.setdefault("do_sample", True)
    for prompt in prompts:  # So that a bad row is refused before any work.
        fast.encode(prompt)
    if stream and len(prompts) > 1:
        raise DepthcError(f"--stream prints one text as it comes; found {len(prompts)} prompts.")
    if stream:
        for piece in fast.stream(prompts[0], **options):
            print(piece, end="", flush=True)
        print()
        return
    for start in range(0, len(prompts), batch_size):
        for answer in fast.predict(prompts[start : start + batch_size], batch_size, **options):
            paths = answer.pop("paths")
            answer["flops"] = sum(answer["flops"])
            answer |= {"path": paths[0], "mean_blocks": sum(map(len, paths)) / len(paths)}
            print(json.dumps(answer), flush=True)


def show_bench(results: Mapping[str, Any]) -> None:
    from depthc.cli.display import machine_text, new_table, show_promise, show_table, spread_text

    table = new_table("", *(f"{name} {results['precision'][name]}" for name in _MODELS), "gain")

    def add(label: str, by_model: Mapping[str, Any], key: str, form: str, gain: str = "") -> None:
        table.add_row(label, *(form.format(by_model[name][key]) for name in _MODELS), gain)

    work, quality, generated = results["work"], results["quality"], results["generated"]
    add("blocks a token", work, "mean_blocks", "{:.2f}")
    add("FLOPs a token", work, "mean_flops", "{:,.0f}", f"{results['ideal_speedup']:.2f}x")
    for name, form in _FIGURES.items():
        if name in quality["dense"]:
            add(name.replace("_", " "), quality, name, form)
    for level in quality["dense"].get("by_level", ()):
        add(f"  level {level}", {m: quality[m]["by_level"] for m in _MODELS}, level, "{:.2%}")
    add("agreement", quality, "agreement", "{:.2%}")
    add("own text: repeated phrases", generated, "repetition", "{:.1%}")
    add("own text: original's perplexity", generated, "perplexity_under_original", "{:.2f}")
    table.add_section()
    for timing in results["latency"]:
        for phase in ("prefill", "decode"):
            rates = [spread_text(timing[phase][name]) for name in _MODELS]
            gain = f"{timing[phase]['speedup']['median']:.2f}x"
            table.add_row(f"batch {timing['batch_size']} {phase}, tokens/s", *rates, gain)
    show_table(table)
    unit = "tokens" if "tokens" in quality["dense"] else "questions"
    print(f"{quality['dense'][unit]:,} {unit}. {machine_text(results['environment'])}")
    show_promise(results)
