"""Tags, answers, embeddings and rankings, from data to a compiled model's answers."""

import functools
import json
import random

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import save_file

import depthc
from depthc import Budget
from depthc.errors import CaptureError, DataError
from depthc.runtime.tasks.spans import entities_of
from tests import sentiment
from tests.sentiment import BAD, GOOD

TAGS = ["O", "B-GOOD", "B-BAD"]
TOKENIZER = sentiment.tokenizer()


def with_head(kind, **changes):
    config = sentiment.untrained(num_hidden_layers=4, intermediate_size=128, **changes).config
    return kind(config).eval()


def tagged(count, seed):
    words = [text.split() for text in sentiment.texts(count, seed)]
    return [
        {"tokens": own, "tags": [TAGS[(w in GOOD) + 2 * (w in BAD)] for w in own]} for own in words
    ]


@functools.cache
def tagger():
    model = with_head(hf.BertForTokenClassification, id2label=dict(enumerate(TAGS)))
    tags = torch.tensor([(word in GOOD) + 2 * (word in BAD) for word in sentiment.WORDS])
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for step in range(40):
        inputs = sentiment.encode(sentiment.texts(8, step))
        model(**inputs, labels=tags[inputs["input_ids"]]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    with_head(hf.BertModel).save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    steps = ["Transformer", "Pooling", "Dense", "Normalize"]
    files = {
        "modules.json": [{"type": f"sentence_transformers.models.{s}", "path": s} for s in steps],
        "sentence_bert_config.json": {"max_seq_length": 20},
        "Pooling/config.json": {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True},
        "Dense/config.json": {
            "bias": False,
            "activation_function": "torch.nn.modules.activation.Tanh",
        },
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    save_file(
        {"linear.weight": torch.eye(128)[::2].contiguous()}, folder / "Dense/model.safetensors"
    )
    return folder


def test_entities_follow_conlls_rules():
    tags = ["B-A", "I-A", "B-A", "I-B", "O", "I-A", "E-A", "I-A", None, "NOUN", "NOUN"]
    spans = [
        ("A", 0, 1),
        ("A", 2, 2),
        ("B", 3, 3),
        ("A", 5, 6),
        ("A", 7, 7),
        ("NOUN", 9, 9),
        ("NOUN", 10, 10),
    ]
    assert list(entities_of(tags)) == spans


def test_a_tagger_lets_sure_words_settle(any_speed, monkeypatch):
    monkeypatch.setattr("depthc.fitting.climbing.Climb.candidates", only("settle"))
    budget = Budget(tagged(140, 0), max_drop=0.05, confidence=0.5, tune=True)
    fast = depthc.compile(tagger(), budget, processor=TOKENIZER)
    found = fast.report["budget"]
    assert (found["holdout"]["metric"], found["holdout"]["score"]) == (
        "entity_f1",
        pytest.approx(1, abs=0.05),
    )
    assert found["flops_share"] < 0.6
    assert "for each token" in str(fast.program)
    assert len(found["depth_maps"][0]["tokens"]) == len(found["depth_maps"][0]["depths"])
    text, words = fast.predict(["The film was  GOOD.", ["a", "", "dull plot"]])
    assert [(e["label"], e["text"], e["start"]) for e in text["entities"]] == [("GOOD", "GOOD", 14)]
    assert words["tags"] == ["O", None, "B-BAD"]


def only(kind):
    from depthc.fitting.climbing import Climb

    every = Climb.candidates
    return lambda self: [candidate for candidate in every(self) if candidate.kind == kind]


def test_gates_for_tokens_train_on_tags():
    fast = depthc.train(
        tagger(), tagged(150, 0), processor=TOKENIZER, method="token-gates", batch_size=8
    )
    found = fast.report["training"]
    assert found["flops_share"] < 0.9
    assert found["holdout"]["score"] > 0.9


@pytest.mark.parametrize(
    ("tags", "message"), [(["O"], "1 tags for 2 tokens"), (["O", "B-UGLY"], "no label 'B-UGLY'")]
)
def test_tags_that_do_not_fit_are_named_by_file_and_line(tmp_path, tags, message):
    rows = [*tagged(30, 0)[:4], {"tokens": ["a", "film"], "tags": tags}, *tagged(30, 1)]
    file = sentiment.write_rows(tmp_path / "tags.jsonl", rows)
    with pytest.raises(DataError, match=f"tags.jsonl, line 5: .*{message}"):
        depthc.compile(
            tagger(), Budget(tagged(60, 2), holdout=file, max_drop=0.1), processor=TOKENIZER
        )


def test_an_answer_is_the_likeliest_span_of_its_context(any_speed):
    model = with_head(hf.BertForQuestionAnswering)
    contexts = sentiment.texts(80, 1)
    contexts[::10] = [" ".join(contexts[n : n + 8]) for n in range(8)]  # Several windows each.
    pairs = zip(sentiment.texts(80, 0), contexts, strict=True)
    rows = [
        {"context": c, "question": q[:20], "answers": {"text": [c.split()[0]]}} for q, c in pairs
    ]
    fitted = depthc.compile(model, Budget(rows, max_drop=0.2, confidence=0.5), processor=TOKENIZER)
    assert set(fitted.report["budget"]["holdout"]["scores"]) == {"f1", "exact_match"}

    question, context = "a film", "the Plot was very dull and the room was cold"
    (found,) = depthc.compile(model, None, processor=TOKENIZER).predict([(question, context)])
    outputs = model(**TOKENIZER(question, context, return_tensors="pt"))
    sums = outputs.start_logits[0, 4:-1, None] + outputs.end_logits[0, None, 4:-1]
    first, last = divmod(int((sums + 100).triu().argmax()), len(sums))
    assert (
        found["answer"]
        == " ".join(context.split()[first : last + 1])
        == context[found["start"] : found["end"]]
    )


def test_a_long_context_is_read_to_its_end():
    model = with_head(hf.BertForQuestionAnswering)
    # With no positions and no attention, a token's logits are its own. GOOD[0]'s are the highest.
    with torch.no_grad():
        model.bert.embeddings.position_embeddings.weight.zero_()
        for block in model.bert.encoder.layer:
            block.attention.output.dense.weight.zero_()
        model.qa_outputs.weight[:] = model.bert(
            **TOKENIZER("", GOOD[0] + " a", return_tensors="pt")
        )[0][0, -3]
    fast, rng = depthc.compile(model, None, processor=TOKENIZER), random.Random(0)
    for _ in range(20):
        question, before, after = (
            " ".join(rng.choices(sentiment.FILLER, k=rng.randint(0, most)))
            for most in (80, 200, 99)
        )
        (found,) = fast.predict([(question, f"{before} {GOOD[0]} {after}")])
        assert (found["answer"], found["start"]) == (GOOD[0], len(before) + 1)
        assert "truncated" not in found or len(question.split()) > 30


def test_an_embedder_keeps_its_own_pooling_and_limit(embedder):
    fast, texts = depthc.compile(embedder, None), ["a fine film", "dull " * 30]
    model = hf.AutoModel.from_pretrained(embedder)
    for text, found in zip(texts, fast.predict(texts), strict=True):
        (hidden,) = model(**TOKENIZER(text, truncation=True, max_length=20, return_tensors="pt"))[
            0
        ].detach()
        expected = torch.cat([hidden[0], hidden.mean(0)])[::2].tanh()
        np.testing.assert_allclose(found["embedding"], expected / expected.norm(), atol=1e-5)
    vectors = [found["embedding"] for found in fast.predict(texts)]
    assert fast.predict([texts])[0]["score"] == pytest.approx(np.dot(*vectors), abs=1e-5)


def test_an_unknown_step_of_an_embedder_is_refused(embedder, tmp_path):
    for file in embedder.glob("*.*"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    (tmp_path / "modules.json").write_text('[{"type": "os.system", "path": ""}]')
    with pytest.raises(CaptureError, match="it has a system step"):
        depthc.compile(tmp_path, None)


def test_an_embedder_is_tuned_on_scored_pairs(any_speed, embedder):
    rng = random.Random(0)
    pairs = zip(sentiment.texts(150, 0), sentiment.texts(150, 1), strict=True)
    rows = [
        {
            "sentence1": a,
            "sentence2": b,
            "score": len(set(a.split()) & set(b.split())) + rng.random(),
        }
        for a, b in pairs
    ]
    found = depthc.compile(embedder, Budget(rows, max_drop=0.2, confidence=0.5, tune=True)).report[
        "budget"
    ]
    assert found["holdout"]["metric"] == "spearman"
    assert found["holdout"]["drop"] <= 0.2
    assert found["mean_blocks"] < 4


def test_a_cross_encoder_ranks_each_querys_passages(any_speed):
    texts = sentiment.texts(240, 3)
    rows = [
        {"query": "film", "passages": texts[n : n + 3], "label": n % 2} for n in range(0, 240, 3)
    ]
    model = sentiment.regressor()
    fast = depthc.compile(
        model, Budget(rows, min_agreement=0.7, confidence=0.5), processor=TOKENIZER
    )
    holdout = fast.report["budget"]["holdout"]
    assert holdout["agreement"] >= 0.7
    assert "same passage first" in holdout["agreement_means"]
    (ranked,) = fast.predict([("film", texts[:3])])
    alone = [found["score"] for found in fast.predict([("film", text) for text in texts[:3]])]
    assert ranked["scores"] == pytest.approx(alone, abs=1e-4)
    assert ranked["order"] == np.argsort(alone)[::-1].tolist()
