"""A published model, downloaded from the hub, through the main job."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import depthc

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
EXAMPLES = Path(__file__).parents[1] / "examples"

pytestmark = pytest.mark.download


@pytest.fixture(scope="module")
def unseen():
    lines = (EXAMPLES / "reviews-test.jsonl").read_text(encoding="utf-8").splitlines()
    texts = [json.loads(line)["text"] for line in lines[::2]]
    inputs = AutoTokenizer.from_pretrained(NAME)(texts, padding=True, return_tensors="pt")
    with torch.no_grad():
        return inputs, AutoModelForSequenceClassification.from_pretrained(NAME)(**inputs).logits


def agreement(found, expected):
    return (found.argmax(-1) == expected.argmax(-1)).float().mean()


def test_a_chain_of_every_block_is_the_model(unseen):
    inputs, expected = unseen
    found = depthc.compile(NAME, depthc.Chain("0-5"))(**inputs).logits
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
    assert (
        agreement(depthc.compile(NAME, None, precision="int8")(**inputs).logits, expected) >= 0.98
    )


@pytest.mark.slow
def test_budget_saves_blocks_on_the_bundled_reviews(unseen, any_speed):
    inputs, expected = unseen
    trace = depthc.compile(NAME, depthc.Budget(EXAMPLES / "reviews.jsonl")).trace(**inputs)
    assert agreement(trace.outputs.logits, expected) >= 0.97
    assert sum(map(len, trace.paths)) / len(trace.paths) < 5
