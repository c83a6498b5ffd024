"""The scoreboard's tasks: a model, and the rows that fit, set the operating point and score it."""

from __future__ import annotations

import json
import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from finetune import CACHE

Rows = list[dict[str, Any]]
Splits = tuple[Rows, Rows | None, Rows]  # With no holdout, Budget takes it from the first.
_PASSAGES = 4


@dataclass(frozen=True)
class Case:
    source: str | Callable[[], Path]  # A name, or what makes a model with random weights.
    optimum_task: str | None  # None where Optimum has no class for the model.
    splits: Callable[[Path], Splits]
    large_batch: int = 32
    tune: bool = False
    max_drop: float = 0.01
    image_size: dict[str, int] | None = None  # In place of the processor's own.

    @property
    def is_trained(self) -> bool:
        """If not, it has no quality to keep, and is compiled with every block."""
        return isinstance(self.source, str)

    @property
    def model(self) -> str | Path:
        return self.source if self.is_trained else self.source()

    @property
    def processor(self) -> Any:
        return self.image_size and hf.AutoImageProcessor.from_pretrained(
            self.model, size=self.image_size
        )


def _read(file: Path) -> Rows:
    """Shuffled, because files are often in order of class. Images get their whole paths."""
    rows = [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()]
    for row in (row for row in rows if "file" in row):
        row["file"] = str(file.parent / row["file"])
    return random.Random(0).sample(rows, len(rows))


def _halves(rows: Rows) -> tuple[Rows, Rows]:
    return rows[::2], rows[1::2]


def _by_article(data: Path) -> list[Rows]:
    """SQuAD in three parts that share no article."""
    rows = _read(data / "squad/validation_sample.jsonl")
    titles = sorted({row["title"] for row in rows})
    return [[row for row in rows if titles.index(row["title"]) % 3 == n] for n in range(3)]


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w{4,}", text.lower()))  # Shorter ones are mostly grammar.


def _queries(rows: Rows) -> Rows:
    """Each question's paragraph, among those of its article that a search would confuse it with.

    Against others drawn blindly, a single block ranks nearly as well as the whole model.
    """
    queries = []
    for row in rows:
        others = {r["context"] for r in rows if r["title"] == row["title"]} - {row["context"]}
        asked = _words(row["question"])
        nearest = sorted(others, key=lambda text: (-len(asked & _words(text)), text))
        passages = sorted([row["context"], *nearest[: _PASSAGES - 1]])
        label = passages.index(row["context"])
        queries.append({"query": row["question"], "passages": passages, "label": label})
    return queries


def _sentiment(data: Path) -> Splits:
    train, validation, test = (
        _read(data / f"sst2/{n}.jsonl") for n in ("train", "validation", "test")
    )
    return train[:3000], validation, test


def _images(data: Path) -> Splits:
    fitting, scoring = (
        _read(data / f"imagenet_{n}/labels.jsonl") for n in ("one_per_class", "val")
    )
    return fitting, *_halves(scoring)  # The model has seen the first set.


def _tags(data: Path) -> Splits:
    train, validation = (
        _read(data / f"conll2003/{n}.jsonl") for n in ("train_sample", "validation")
    )
    # The model knows its training rows by heart. Other news shows what it makes of new names.
    news = [
        row[n].split()
        for row in _read(data / "mrpc/train.jsonl")
        for n in ("sentence1", "sentence2")
    ]
    unlabelled = [{"tokens": tokens} for tokens in [*(row["tokens"] for row in train), *news]]
    return unlabelled, *_halves(validation)


def _pairs(data: Path) -> Splits:
    return _read(data / "stsb/train.jsonl"), *_halves(_read(data / "stsb/validation.jsonl"))


def _questions(data: Path) -> Splits:
    fitting, holdout, scoring = _by_article(data)
    return fitting, holdout, scoring


def _rankings(data: Path) -> Splits:
    fitting, holdout, scoring = map(_queries, _by_article(data))
    return fitting, holdout, scoring


def _objects(data: Path) -> Splits:
    unlabelled = [{"file": r["file"]} for r in _read(data / "imagenet_one_per_class/labels.jsonl")]
    return unlabelled[:32], *_halves(_read(data / "coco_val/labels.jsonl"))


def _scenes(data: Path) -> Splits:
    return [], None, [{"file": row["file"]} for row in _read(data / "coco_val/labels.jsonl")]


def _segformer() -> Path:
    """SegFormer-B0, for ADE20K's 150 classes."""
    if not (folder := CACHE / "segformer-b0-random").exists():
        torch.manual_seed(0)
        hf.SegformerForSemanticSegmentation(hf.SegformerConfig(num_labels=150)).save_pretrained(
            folder
        )
        hf.SegformerImageProcessorPil().save_pretrained(folder)
    return folder


CASES = {
    "sentiment": Case(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "text-classification",
        _sentiment,
    ),
    "images": Case("google/vit-base-patch16-224", "image-classification", _images, 16),
    "tags": Case("dslim/bert-base-NER", "token-classification", _tags, tune=True),
    "embeddings": Case(
        "sentence-transformers/all-MiniLM-L12-v2", "feature-extraction", _pairs, tune=True
    ),
    "questions": Case(
        "distilbert/distilbert-base-cased-distilled-squad",
        "question-answering",
        _questions,
        8,
        tune=True,
    ),
    "reranking": Case(
        "cross-encoder/ms-marco-MiniLM-L6-v2", "text-classification", _rankings, 8, tune=True
    ),
    # 50 images cannot show one point, even as a plain estimate.
    "detection": Case(
        "facebook/detr-resnet-50",
        None,
        _objects,
        1,
        max_drop=0.02,
        image_size={"shortest_edge": 416, "longest_edge": 693},
    ),
    "segmentation": Case(_segformer, "semantic-segmentation", _scenes, 4),
}
