"""A compiled model inside transformers.pipeline gives what the original does."""

import pytest
import transformers as hf

import depthc
from tests import decoders, sentiment
from tests.tasks.pictures import parts, picture


def nearly(found):
    return [*map(nearly, found)] if isinstance(found, list) else pytest.approx(found, abs=2e-3)


def both(task, model, tmp_path, processor, role):
    depthc.compile(model, None, processor=processor).save(tmp_path)
    return [hf.pipeline(task, own, **{role: processor}) for own in (depthc.load(tmp_path), model)]


@pytest.mark.parametrize("task", ["text-classification", "token-classification"])
def test_texts(task, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.pipelines.base.logger.error", pytest.fail)
    model = sentiment.untrained(num_hidden_layers=2)
    model = model if task.startswith("text") else hf.BertForTokenClassification(model.config).eval()
    ours, theirs = both(task, model, tmp_path, sentiment.tokenizer(), "tokenizer")
    texts = sentiment.texts(5, 0)
    assert ours(texts, batch_size=2) == nearly(theirs(texts, batch_size=2))


def test_images(tmp_path):
    model, processor = parts("vit")
    ours, theirs = both("image-classification", model, tmp_path, processor, "image_processor")
    assert ours(picture()) == nearly(theirs(picture()))


def test_generation(tmp_path):
    ours, theirs = both(
        "text-generation", decoders.model("llama"), tmp_path, sentiment.tokenizer(), "tokenizer"
    )
    options = {"do_sample": False, "max_new_tokens": 5}
    assert ours("a fine film", **options) == theirs("a fine film", **options)
