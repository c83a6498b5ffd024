"""Fixtures for language models."""

import json
import random

import pytest
import torch
import transformers as hf

import depthc
from tests import decoders

WORDS = ["the cat", "a dog", "runs", "sleeps", "at home", "all day."]


def sentences(count, seed):
    rng = random.Random(seed)
    parts = WORDS[:2], WORDS[2:4], WORDS[4:]
    return [f"{number} " + " ".join(map(rng.choice, parts)) for number in range(count)]


@pytest.fixture(scope="session")
def lines():
    return sentences(600, seed=1)


@pytest.fixture(scope="session")
def writer(tmp_path_factory):
    """The folder of a small Llama that has learned a made-up language."""
    torch.manual_seed(0)
    config, tokenizer = decoders.CONFIGS["llama"](), decoders.tokenizer()
    config.initializer_range = 0.02
    model = hf.LlamaForCausalLM(config)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    ids = torch.tensor(tokenizer("\n".join(sentences(999, seed=0)))["input_ids"])
    for _ in range(120):
        batch = ids[torch.randint(len(ids) - 128, (2, 1)) + torch.arange(128)]
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    folder = tmp_path_factory.mktemp("writer")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def artifact(writer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("artifact")
    depthc.compile(writer, None).save(folder)
    return folder


@pytest.fixture
def write(tmp_path):
    def to_file(rows, name="data.jsonl"):
        (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
        return tmp_path / name

    return to_file
