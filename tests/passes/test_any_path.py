import numpy as np
import onnxruntime
import pytest
import torch

import depthc
from depthc import AnyPath, Chain
from depthc.errors import InputError, PolicyError
from tests import decoders, models, sentiment

PATHS = [[0, 1, 2, 3], [1, 1, 3], [0, 1, 0, 1, 2, 2]]


@pytest.fixture(scope="module")
def fast():
    return depthc.compile(models.model("bert"), AnyPath(2), processor=sentiment.tokenizer())


def test_each_row_takes_the_path_that_it_is_given(fast):
    feed = models.feed("bert", (7, 3, 9))
    trace = fast.trace(**feed, path=PATHS)
    assert trace.paths == PATHS and fast.trace(**feed).paths == [PATHS[0]] * 3
    for row, path in enumerate(PATHS):
        expected = depthc.compile(models.model("bert"), Chain(path), target="torch")(**feed).logits
        np.testing.assert_allclose(trace.outputs.logits[row], expected[row], atol=1e-4)
    assert fast.predict(["good", "a bad film"], path="(0-1)x2,3")[1]["path"] == [0, 1, 0, 1, 3]


def test_plain_onnx_runtime_takes_a_path_and_fails_on_one_that_does_not_fit(fast):
    session = onnxruntime.InferenceSession(fast.folder / "model.onnx")
    feed = fast.encoder.feed(fast.encoder.encode(["good", "a bad film"]))
    (logits,) = session.run(["logits"], feed | {"depthc_path": np.array([[1, 1, 3], [2, -1, -1]])})
    np.testing.assert_allclose(logits, fast(**feed, path=["1,1,3", "2"]).logits)
    for path in ([[0, 4]], [[1, 1, 1, 1]]):
        with pytest.raises(Exception, match="out of data bounds"):
            session.run(["logits"], feed | {"depthc_path": np.array(path)})


@pytest.mark.parametrize("target", ["onnxruntime", "torch"])
def test_a_language_model_generates_along_each_rows_path(target):
    model, inputs = decoders.model("llama"), decoders.prompts([6, 2, 9])
    options = {"max_new_tokens": 12, "min_new_tokens": 12}
    found = depthc.compile(model, AnyPath(2), target=target).generate(
        **inputs, **options, path=PATHS
    )
    for row, path in list(enumerate(PATHS))[1:]:
        chain = depthc.compile(model, Chain(path), target="torch")
        assert torch.equal(found[row], chain.generate(**inputs, **options)[row])


def test_a_path_that_the_model_cannot_take_is_refused(fast, gated):
    for path, message in (("0x4", "turns back 3 times"), ([4], "from 0 to 3"), (1.5, "A path is")):
        with pytest.raises(InputError, match=message):
            fast.predict("good", path=path)
    with pytest.raises(InputError, match="3 paths for 2 rows"):
        fast(**models.feed("bert", (3, 4)), path=PATHS)
    with pytest.raises(InputError, match="one path for all"):
        fast.predict(["good", "bad", "fine"], path=PATHS)
    with pytest.raises(InputError, match="not an input"):
        gated.predict("good", path="0-1")
    with pytest.raises(PolicyError, match="no other rule"):
        depthc.Policy(AnyPath(), Chain("0-1"))
