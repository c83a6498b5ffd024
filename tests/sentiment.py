"""A small BERT, trained here on a made-up task with easy and hard rows, so that depth can go."""

import functools
import json
import random

import torch
import transformers as hf

GOOD, BAD = ["good", "fine", "great", "warm"], ["bad", "dull", "poor", "cold"]
FILLER = ["the", "a", "film", "meal", "was", "very", "and", "room", "quite", "plot"]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "not", *GOOD, *BAD, *FILLER]
LABELS = ["negative", "positive"]
DEPTH = 6


def tokenizer():
    return hf.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)})


def rows(count, seed):
    """The label is the sign of the one opinion word, flipped by a "not"."""
    rng = random.Random(seed)
    made = []
    for _ in range(count):
        positive, negated = rng.random() < 0.5, rng.random() < 0.2
        words = [*rng.choices(FILLER, k=rng.randint(4, 24)), rng.choice(GOOD if positive else BAD)]
        words += ["not"] * negated
        rng.shuffle(words)
        made.append({"text": " ".join(words), "label": int(positive != negated)})
    return made


def texts(count, seed):
    return [row["text"] for row in rows(count, seed)]


def write_rows(path, made):
    path.write_text("\n".join(map(json.dumps, made)))
    return path


def encode(batch):
    return tokenizer()(batch, padding=True, return_tensors="pt")


def untrained(**changes):
    torch.manual_seed(0)
    settings = dict(  # noqa: C408
        vocab_size=len(WORDS),
        hidden_size=64,
        num_hidden_layers=DEPTH,
        num_attention_heads=2,
        intermediate_size=512,
        max_position_embeddings=64,
        id2label=dict(enumerate(LABELS)),
        initializer_range=0.05,
    )
    return hf.BertForSequenceClassification(hf.BertConfig(**settings | changes)).eval()


def is_ours(module):
    is_bert = type(module) is hf.BertForSequenceClassification
    return is_bert and module.config.vocab_size == len(WORDS)


@functools.cache
def model():
    bert = untrained()
    optimizer = torch.optim.Adam(bert.parameters(), 5e-4)
    for step in range(120):
        batch = rows(16, seed=1000 + step)
        labels = torch.tensor([row["label"] for row in batch])
        bert(**encode([row["text"] for row in batch]), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return bert


@functools.cache
def regressor():
    """The same model, answering with a rating around 2.5."""
    rater, own = untrained(id2label={0: "rating"}), model().state_dict()
    own["classifier.weight"] = own["classifier.weight"].diff(dim=0) / 4
    own["classifier.bias"] = own["classifier.bias"].diff() / 4 + 2.5
    rater.load_state_dict(own)
    return rater
