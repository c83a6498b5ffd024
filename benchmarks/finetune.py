"""Fine-tune a dense model on a GLUE task with plain transformers: what the benchmarks compile.

    python benchmarks/finetune.py DATA_DIR [--base MODEL] [--rows N] [--epochs N]

DATA_DIR holds train.jsonl, with one or two text fields and "label". The model is cached in a folder
named after the base and the task. A killed run resumes from its last checkpoint.
"""

from __future__ import annotations

import argparse
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from rich.progress import track
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    get_linear_schedule_with_warmup,
)

BASE_MODEL = "google-bert/bert-base-uncased"
CACHE = Path.home() / ".cache" / "depthc"
CACHED_MODEL = CACHE / "bert-base-sst2"
BATCHES_PER_BUCKET = 50
CHECKPOINT_STEPS = 200


@dataclass(frozen=True)
class Schedule:
    epochs: int
    rate: float
    batch_size: int


def length_bucketed_batches(lengths: list[int], size: int, rng: random.Random) -> list[list[int]]:
    """Shuffled batches whose rows have similar lengths, so that little time goes to padding."""
    batches = []
    bucket_size = size * BATCHES_PER_BUCKET
    for start in range(0, len(lengths), bucket_size):
        rows = range(start, min(start + bucket_size, len(lengths)))
        bucket = sorted(rows, key=lengths.__getitem__)
        batches += [bucket[i : i + size] for i in range(0, len(bucket), size)]
    rng.shuffle(batches)
    return batches


def tokenize(tokenizer: Any, rows: pd.DataFrame, **options: Any) -> Any:
    columns = [list(rows[name]) for name in rows if name != "label"]
    return tokenizer(*columns, truncation=True, **options)


def batch_tensors(tokenizer: Any, rows: pd.DataFrame, device: torch.device) -> Any:
    inputs = tokenize(tokenizer, rows, padding=True, return_tensors="pt")
    inputs["labels"] = torch.tensor(list(rows["label"]))
    return inputs.to(device)


def train(model: Any, tokenizer: Any, rows: pd.DataFrame, plan: Schedule, checkpoint: Path) -> None:
    lengths = [len(ids) for ids in tokenize(tokenizer, rows)["input_ids"]]
    rng = random.Random(torch.initial_seed())
    epochs = [length_bucketed_batches(lengths, plan.batch_size, rng) for _ in range(plan.epochs)]
    batches = [batch for epoch in epochs for batch in epoch]
    optimizer = torch.optim.AdamW(model.parameters(), lr=plan.rate, weight_decay=0.01, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, len(batches) // 16, len(batches))
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint, weights_only=True).items():
            parts[name].load_state_dict(state)

    # Emulated bf16 is slower than fp32, so use it only where the hardware has it.
    native_bf16 = model.device.type == "cuda" or torch.cpu.get_capabilities().get("avx512_bf16")
    model.train()
    for step in track(range(schedule.last_epoch, len(batches)), "Fine-tuning"):
        inputs = batch_tensors(tokenizer, rows.iloc[batches[step]], model.device)
        with torch.autocast(model.device.type, torch.bfloat16, enabled=bool(native_bf16)):
            loss = model(**inputs).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if (step + 1) % CHECKPOINT_STEPS == 0:
            partial = checkpoint.with_suffix(".partial")
            torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
            partial.replace(checkpoint)


def training_rows(data: Path, count: int | None) -> pd.DataFrame:
    return pd.read_json(data / "train.jsonl", lines=True).sample(frac=1, random_state=0)[:count]


def with_new_head(base: str, rows: pd.DataFrame) -> Any:
    """A fractional label means a regression, which has one output."""
    labels = rows["label"]
    outputs = 1 if (labels % 1).any() else int(labels.max()) + 1
    return AutoModelForSequenceClassification.from_pretrained(base, num_labels=outputs)


def finetune(base: str, rows: pd.DataFrame, output: Path, plan: Schedule, seed: int = 0) -> Path:
    if (output / "model.safetensors").exists():
        return output
    torch.manual_seed(seed)
    tokenizer = AutoTokenizer.from_pretrained(base)
    model = with_new_head(base, rows).to("cuda" if torch.cuda.is_available() else "cpu")
    output.mkdir(parents=True, exist_ok=True)
    checkpoint = output / "checkpoint.pt"
    train(model, tokenizer, rows, plan, checkpoint)
    tokenizer.save_pretrained(output)
    model.save_pretrained(output)
    checkpoint.unlink(missing_ok=True)
    return output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, metavar="DATA_DIR")
    parser.add_argument("--base", default=BASE_MODEL, help="a hub name or a folder")
    parser.add_argument("--output", type=Path)
    parser.add_argument("--rows", type=int, default=45_000, help="training rows to draw")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--learning-rate", type=float, default=3e-5)
    parser.add_argument("--batch-size", type=int, default=32)
    args = parser.parse_args()
    name = f"{Path(args.base).name.removesuffix('-uncased')}-{args.data.resolve().name}"
    rows = training_rows(args.data, args.rows)
    plan = Schedule(args.epochs, args.learning_rate, args.batch_size)
    print(finetune(args.base, rows, args.output or CACHE / name, plan))


if __name__ == "__main__":
    main()
