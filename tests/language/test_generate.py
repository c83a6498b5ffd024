"""generate's options, against transformers where it has them."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st

import depthc
from depthc.errors import InputError
from depthc.runtime.chat import render_chat
from depthc.runtime.options import Options
from depthc.runtime.sampling import candidates
from tests import decoders
from tests.decoders import CONTEXT, prompts

CHAT = [{"role": "user", "content": "hello there"}]


@pytest.fixture(scope="module")
def fast():
    return depthc.compile(decoders.model("qwen2"), None, processor=decoders.tokenizer())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_length": 12, "num_beams": 1},
        {"max_new_tokens": 4, "min_new_tokens": 4, "eos_token_id": 50256},
        {"max_new_tokens": 30, "eos_token_id": list(range(20, 26)), "pad_token_id": 7},
        {"max_new_tokens": 30, "eos_token_id": list(range(20, 40)), "min_new_tokens": 9},
        {"repetition_penalty": 1.5, "suppress_tokens": [0, *range(30, 50)]},
        {"generation_config": hf.GenerationConfig(max_new_tokens=3)},
    ],
)
def test_greedy_options_give_what_transformers_does(fast, options):
    inputs = prompts([8, 3, 5])
    expected = decoders.model("qwen2").generate(**inputs, **options)
    assert torch.equal(fast.generate(**inputs, **options), expected)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.integers(0, 99), st.floats(0.1, 3), st.integers(1, 70), st.floats(0.05, 1), st.floats(0, 0.5)
)
def test_sampling_draws_from_the_distribution_that_transformers_does(seed, heat, k, p, least):
    logits = scores = 2 * torch.randn(1, 60, generator=torch.Generator().manual_seed(seed))
    steps = hf.TemperatureLogitsWarper(heat), hf.TopKLogitsWarper(k), hf.TopPLogitsWarper(p)
    for warp in (*steps, hf.MinPLogitsWarper(least)):
        scores = warp(None, scores)
    options = Options(do_sample=True, temperature=heat, top_k=k, top_p=p, min_p=least)
    tokens, chances = candidates(logits[0].numpy(), options)
    np.testing.assert_allclose(np.bincount(tokens, chances, 60), scores.softmax(-1)[0], atol=1e-5)


def test_a_seeded_sample_does_not_depend_on_the_batch_and_equal_prompts_differ(fast):
    def sample(texts, seed=1):
        return [a["tokens"] for a in fast.predict(texts, do_sample=True, seed=seed)]

    first, _, again = sample(["abc", "a longer one", "abc"])
    assert sample(["abc"]) == [first] != [again]
    assert sample(["abc"], seed=2) != [first]
    runs = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        runs.append(fast.generate(**prompts([4]), do_sample=True).tolist())
    assert runs[0] == runs[1] != runs[2]


def test_streams_and_stop_strings(fast):
    (whole,) = fast.predict("abc", max_new_tokens=30, eos_token_id=None)
    assert whole["text"] == decoders.tokenizer().decode(whole["tokens"], skip_special_tokens=True)
    stop = whole["text"][9:12]
    options = {"max_new_tokens": 30, "eos_token_id": None, "stop_strings": [stop]}
    (cut,), pieces = fast.predict("abc", **options), list(fast.stream("abc", **options))
    assert (whole["stop"], cut["stop"]) == ("length", "stop_string")
    assert cut["text"] == "".join(pieces) == whole["text"].partition(stop)[0]
    assert len(pieces) > 1

    streamer = hf.TextIteratorStreamer(
        decoders.tokenizer(), skip_prompt=True, skip_special_tokens=True
    )
    fast.generate([fast.encode("abc").ids], max_new_tokens=30, eos_token_id=None, streamer=streamer)
    assert "".join(streamer) == whole["text"]


def test_a_chat_is_tokenized_as_transformers_does_and_its_template_runs_no_code(fast):
    expected = decoders.tokenizer().apply_chat_template(CHAT, add_generation_prompt=True)
    assert fast.encode(CHAT).ids == expected["input_ids"]
    hostile = replace(fast.language, chat_template="{{ messages.__class__.__mro__ }}")
    with pytest.raises(InputError, match="SecurityError"):
        render_chat(hostile, CHAT)


def test_a_saved_model_generates_without_torch(fast, tmp_path):
    fast.save(tmp_path / "fast")
    script = (
        "import sys; sys.modules['torch'] = sys.modules['transformers'] = None; import depthc\n"
        f"print(depthc.load(sys.argv[1]).predict([{CHAT}, 'abc']))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "fast"], text=True)
    assert printed.strip() == str(fast.predict([CHAT, "abc"]))


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        ([[5] * (CONTEXT + 1)], {}, "context limit of 128"),
        ([[5] * 100], {"max_new_tokens": 29}, "context limit of 128"),
        ([[]], {}, "row 0 is empty"),
        ([[5], [5]], {"attention_mask": [[1], [0]]}, "row 1 is empty"),
        ([[-1]], {}, "the token -1"),
        ([5, 6], {}, r"expected \[batch, length\]"),
        ([[5]], {"num_beams": 2}, "does not support 'num_beams'"),
        ([[5]], {"max_tokens": 2}, "does not support 'max_tokens'"),
        ([[5]], {"temperature": 0.7}, "unless do_sample=True"),
        ([[5]], {"temperature": 0, "do_sample": True}, "temperature must be a number above 0"),
        ([[5]], {"max_new_tokens": 0}, "max_new_tokens must be"),
        ([[5]], {"min_new_tokens": 5, "max_new_tokens": 4}, "above max_new_tokens"),
    ],
)
def test_bad_input_is_refused_by_name(fast, ids, options, message):
    with pytest.raises(InputError, match=message):
        fast.generate(ids, **options)


@pytest.mark.parametrize(("prompt", "message"), [("", "empty"), ("a" * 200, "context limit")])
def test_bad_text_is_refused_and_never_cut(fast, prompt, message):
    with pytest.raises(InputError, match=message):
        fast.stream(prompt)


def test_an_unsupported_default_of_the_models_own_must_be_switched_off():
    with pytest.raises(InputError, match="generation_config sets it; pass num_beams=None"):
        Options.of({}, {"num_beams": 4})
    assert Options.of({"num_beams": None}, {"num_beams": 4, "temperature": 0.6}).temperature == 0.6
