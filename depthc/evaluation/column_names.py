"""The names that data usually gives its columns, in the form that `normal` gives them."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from depthc.runtime.images import SUFFIXES

IGNORED = ("id", "idx", "index", "", "unnamed:_0")
TEXTS = (
    *("text", "sentence", "review", "review_text", "content", "comment", "tweet", "document"),
    *("sentence1", "sentence2", "sentence_1", "sentence_2", "text1", "text2", "text_a", "text_b"),
    *("text_pair", "premise", "hypothesis", "question", "question1", "question2"),
    *("query", "passage", "prompt"),
)
WORDS = ("tokens", "words")
QUERIES, PASSAGES = ("query", "question"), ("passages", "documents", "candidates")
IMAGES = ("file", "image", "file_name", "filename", "path", "image_path", "img")
LABELS = ("label", "labels", "tags", "ner_tags", "answers")
# These are the label only where there is no better one, and nothing else could be.
OTHER_LABELS = ("target", "class", "category", "sentiment", "gold_label", "score", "answer", "y")
BOXES, BOX_CLASSES = ("boxes", "bbox"), ("category_ids", "categories", "category", "labels")
MASKS = ("mask", "annotation")
ALL = {*IGNORED[:2], *TEXTS, *WORDS, *IMAGES, *LABELS, *OTHER_LABELS}


def normal(column: Any) -> str:
    return "_".join(str(column).lower().split())


def fields_of(row: Any) -> dict[str, Any]:
    """Empty for a row whose parts have no names."""
    return {normal(name): item for name, item in row.items()} if isinstance(row, Mapping) else {}


def is_list(cell: Any) -> bool:
    return isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) == 1


def is_image(cell: Any) -> bool:
    if isinstance(cell, str | os.PathLike):
        return str(cell).lower().endswith(SUFFIXES)
    return hasattr(cell, "getexif") or (isinstance(cell, Mapping) and "bytes" in cell)
