"""Fine-tune BERT-base on SST-2 and cache it: the model that the benchmarks compile.

    python benchmarks/finetune.py DATA_DIR

DATA_DIR holds train.jsonl and validation.jsonl, with the fields "sentence" and "label".
A killed run resumes from its last checkpoint.
"""

from __future__ import annotations

import argparse
import random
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
CACHED_MODEL = Path.home() / ".cache" / "depthc" / "bert-base-sst2"
BATCH_SIZE = 32
BATCHES_PER_BUCKET = 50
CHECKPOINT_STEPS = 200


def length_bucketed_batches(lengths: list[int], rng: random.Random) -> list[list[int]]:
    """Shuffled batches whose rows have similar lengths, so that little time goes to padding."""
    batches = []
    bucket_size = BATCH_SIZE * BATCHES_PER_BUCKET
    for start in range(0, len(lengths), bucket_size):
        rows = range(start, min(start + bucket_size, len(lengths)))
        bucket = sorted(rows, key=lengths.__getitem__)
        batches += [bucket[i : i + BATCH_SIZE] for i in range(0, len(bucket), BATCH_SIZE)]
    rng.shuffle(batches)
    return batches


def batch_tensors(tokenizer: Any, rows: pd.DataFrame, device: torch.device) -> Any:
    inputs = tokenizer(list(rows["sentence"]), padding=True, return_tensors="pt")
    inputs["labels"] = torch.tensor(list(rows["label"]))
    return inputs.to(device)


def train(model: Any, tokenizer: Any, rows: pd.DataFrame, checkpoint: Path) -> None:
    lengths = [len(ids) for ids in tokenizer(list(rows["sentence"]))["input_ids"]]
    batches = length_bucketed_batches(lengths, random.Random(0))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-5, weight_decay=0.01, fused=True)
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


@torch.inference_mode()
def accuracy(model: Any, tokenizer: Any, rows: pd.DataFrame) -> float:
    model.eval()
    right = 0
    for start in range(0, len(rows), BATCH_SIZE):
        inputs = batch_tensors(tokenizer, rows[start : start + BATCH_SIZE], model.device)
        right += int((model(**inputs).logits.argmax(-1) == inputs["labels"]).sum())
    return right / len(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, metavar="DATA_DIR")
    parser.add_argument("--output", type=Path, default=CACHED_MODEL)
    parser.add_argument("--rows", type=int, default=45_000, help="training rows to draw")
    args = parser.parse_args()
    if (args.output / "model.safetensors").exists():
        print(f"Already cached in {args.output}")
        return

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(BASE_MODEL)
    model = AutoModelForSequenceClassification.from_pretrained(
        BASE_MODEL, id2label={0: "negative", 1: "positive"}
    ).to("cuda" if torch.cuda.is_available() else "cpu")
    rows = pd.read_json(args.data / "train.jsonl", lines=True).sample(frac=1, random_state=0)
    args.output.mkdir(parents=True, exist_ok=True)
    checkpoint = args.output / "checkpoint.pt"
    train(model, tokenizer, rows[: args.rows], checkpoint)
    tokenizer.save_pretrained(args.output)
    model.save_pretrained(args.output)
    checkpoint.unlink(missing_ok=True)

    validation = pd.read_json(args.data / "validation.jsonl", lines=True)
    print(f"Validation accuracy {accuracy(model, tokenizer, validation):.1%}; in {args.output}")


if __name__ == "__main__":
    main()
