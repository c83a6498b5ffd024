"""The cache against recomputing, the batch against its rows, and ONNX against the interpreter."""

import copy

import numpy as np
import onnxruntime
import pytest
import torch
import transformers as hf
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import depthc
from depthc import Chain, Exit, Loop, Parallel, Policy, Route, Skip
from depthc.backends.target import Target
from depthc.backends.torch import TorchEngine
from depthc.errors import InputError, PolicyError
from depthc.passes.pipeline import apply_policy
from tests import decoders
from tests.decoders import prompts
from tests.models import DEPTH, Hash

EVERY_OP = Policy(
    Chain("0,0-3"),
    Route(0, Hash(3, seed=4)),
    Loop(1, Hash(seed=3), cap=3, per_token=True),
    Exit(1, None, 0.5, Hash(seed=2)),
    Skip(2, Hash(seed=1), per_token=True),
)
EXACTLY = {"max_new_tokens": 80, "min_new_tokens": 80}  # Ten times the example's length.


def as_feed(inputs):
    return {name: tensor.numpy() for name, tensor in inputs.items()}


def assert_same(found, expected, feed):
    assert found.keys() == expected.keys()
    real = feed["attention_mask"] == 1
    for name in expected:
        np.testing.assert_allclose(found[name][real], expected[name][real], atol=2e-3, err_msg=name)


def rearranged(name, blocks):
    """The chain in transformers' own code, which is right only without a cache."""
    model = copy.deepcopy(decoders.model(name))
    inner = model.base_model
    stack = "h" if name == "gpt2" else "layers"
    setattr(inner, stack, nn.ModuleList(getattr(inner, stack)[index] for index in blocks))
    if kinds := getattr(model.config, "layer_types", None):
        model.config.layer_types = [kinds[index] for index in blocks]
    model.config.num_hidden_layers = len(blocks)
    return model


@pytest.mark.parametrize("name", decoders.CONFIGS)
def test_a_chain_with_skips_and_repeats_generates_what_recomputing_does(name):
    blocks, inputs = [0, 1, 1, 3, 0], prompts([9, 3])
    found = depthc.compile(decoders.model(name), Chain(blocks)).generate(**inputs, **EXACTLY)
    # One pass over the result says what recomputing would have picked at every step.
    for row, length in zip(found, (9, 3), strict=True):
        text = row[None, 9 - length :]
        logits = rearranged(name, blocks)(text, use_cache=False).logits[0, length - 1 : -1]
        logits[:, decoders.END] = -torch.inf
        assert row[9:].tolist() == logits.argmax(-1).tolist()


@pytest.mark.parametrize("name", ["gpt2", "gemma3", "olmoe"])
def test_gated_generation_is_the_same_cached_or_not_batched_or_alone_on_either_backend(name):
    fast = depthc.compile(decoders.model(name), EVERY_OP)
    options = {"max_new_tokens": 16, "min_new_tokens": 16, "return_dict_in_generate": True}
    inputs = prompts([7, 1, 12, 4, 5, 9])
    batch = fast.generate(**inputs, **options)
    assert len({tuple(path) for row in batch.paths for path in row}) > 6
    for index, (ids, real) in enumerate(zip(*inputs.values(), strict=True)):
        alone = fast.generate(ids[real == 1][None], **options)
        assert alone.sequences[0, -16:].tolist() == batch.sequences[index, -16:].tolist()
        assert alone.paths == [batch.paths[index]]
    recomputed = fast.generate(**inputs, **options, use_cache=False)
    fast.engine = TorchEngine(fast.program)
    for other in (recomputed, fast.generate(**inputs, **options)):
        assert torch.equal(other.sequences, batch.sequences)
        assert other.paths == batch.paths


def test_scoring_in_one_pass_equals_decoding_step_by_step():
    gates = [Skip(block, Hash(seed=block), per_token=True) for block in range(DEPTH)]
    fast = depthc.compile(decoders.model("mistral"), Policy(*gates))
    steps = fast.generate(
        **prompts([3]), **EXACTLY, return_dict_in_generate=True, output_logits=True
    )
    whole = fast.trace(steps.sequences[:, :-1])
    torch.testing.assert_close(
        whole.outputs.logits[0, 2:], torch.cat(steps.logits), atol=1e-3, rtol=0
    )
    assert whole.token_paths[0][2:] == steps.paths[0]
    assert [] in steps.paths[0]


gates = st.integers(0, 50).map(lambda seed: Hash(seed=seed))


@st.composite
def policies(draw):
    rules, left = [], False
    for block in range(0, DEPTH, 2):
        per_token, gate = left or draw(st.booleans()), draw(gates)
        span = draw(st.sampled_from([[block], [block, block + 1]]))
        kinds = [
            Skip(span, gate, per_token=per_token),
            Skip(block, gate, "attention", per_token),
            Skip(block, gate, "feed_forward", per_token),
            Loop(span, gate, 3, per_token),
            Route(span, Hash(3, seed=block), per_token),
            Parallel([block, block + 1]),
        ]
        rules.append(draw(st.sampled_from(kinds)))
        if draw(st.booleans()):
            rules.append(Exit(block + 1, None, 0.3, draw(gates)))
            left = True
    return Policy(*rules)


@settings(max_examples=12, deadline=None, derandomize=True, phases=[Phase.generate])
@given(policies(), st.lists(st.integers(1, 12), min_size=1, max_size=5), st.booleans())
def test_onnx_runtime_agrees_with_the_interpreter_on_drawn_programs(policy, lengths, left):
    program = apply_policy(decoders.program("qwen3"), policy)
    engines = Target(threads=1).build(program).engine, TorchEngine(program)
    feed = as_feed(prompts(lengths, side="left" if left else "right"))
    cached = [engine.with_cache(len(lengths), 20) for engine in engines]
    for step in range(3):
        found, expected = (engine.run(feed) for engine in cached)
        new = feed["attention_mask"][:, -feed["input_ids"].shape[1] :]
        assert_same(found, expected, {"attention_mask": new})
        if step == 0 and program.routes_by_prompt:
            last = new.cumsum(1).argmax(1)
            feed["depthc_prompt_route"] = found["depthc_route"][np.arange(len(new)), last]
        # Then a ragged chunk, then single tokens.
        more = as_feed(prompts([2 - (step or row % 2) for row in range(len(lengths))], seed=step))
        feed["input_ids"] = more["input_ids"]
        feed["attention_mask"] = np.hstack([feed["attention_mask"], more["attention_mask"]])


@pytest.mark.parametrize(("precision", "error"), [("int8", 0.03), ("int4", 0.5)])
def test_quantized_rows_stay_near_fp32_and_ignore_their_batch(precision, error):
    model, inputs = decoders.model("olmoe" if precision == "int8" else "llama"), prompts([9, 4])
    fast = depthc.compile(model, Skip(1, Hash(), per_token=True), precision=precision)
    found = fast(**inputs).logits[1, -4:]
    torch.testing.assert_close(
        fast(inputs["input_ids"][1:, -4:]).logits[0], found, atol=1e-4, rtol=0
    )
    exact = model(inputs["input_ids"][:1]).logits
    dense = depthc.compile(model, None, precision=precision)(inputs["input_ids"][:1]).logits
    assert 0 < ((dense - exact).norm(dim=-1) / exact.norm(dim=-1)).median() < error


def test_plain_onnx_runtime_scores_with_no_cache_and_decodes_with_a_growing_one(tmp_path):
    fast = depthc.compile(decoders.model("llama"), Skip("1-2", Hash(), per_token=True))
    fast.save(tmp_path / "fast")
    session = onnxruntime.InferenceSession(tmp_path / "fast" / "model.onnx")
    feed = as_feed(prompts([6, 2]))
    assert [given.name for given in session.get_inputs()] == list(feed)
    expected = fast.generate(**feed, max_new_tokens=8, eos_token_id=None)[:, 6:]
    names = [output.name for output in session.get_outputs()]
    for column in expected.T:
        outputs = dict(zip(names, session.run(None, feed), strict=True))
        assert outputs["logits"][:, -1].argmax(-1).tolist() == column.tolist()
        feed |= {n.replace("present", "past_key_values"): outputs[n] for n in names if "." in n}
        feed["input_ids"] = column[:, None].copy()
        feed["attention_mask"] = np.pad(feed["attention_mask"], [(0, 0), (0, 1)], constant_values=1)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_skipped_token_pays_for_keys_and_values_alone(name):
    policy = Policy(*(Skip(block, Hash(seed=block), per_token=True) for block in range(DEPTH)))
    fast, inputs = depthc.compile(decoders.model(name), policy, target="torch"), prompts([12])
    with FlopCounterMode(display=False) as counter:
        trace = fast.trace(**inputs)
    counted = counter.get_flop_counts()["Global"]
    products = sum(n for op, n in counted.items() if str(op) in ("aten.mm", "aten.addmm"))
    attention = sum(4 * 32 * seen * len(p) for seen, p in enumerate(trace.token_paths[0], 1))
    pooling = 12 * DEPTH * 2 * 32
    assert trace.flops == [products + attention + pooling]
    heads = 4 if name == "gpt2" else 2
    assert fast.manifest.plan[1].keys_cost == 2 * 32 * 2 * heads * 8


def test_an_eager_bf16_model_is_captured_and_left_as_it_was(monkeypatch):
    monkeypatch.setattr("depthc.compiler.precision.MOST_COPIED_WEIGHTS", 0)
    config = decoders.CONFIGS["llama"]()
    model = hf.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", dtype="bfloat16"
    )
    fast, inputs = depthc.compile(model, None), prompts([5])
    assert (model.config._attn_implementation, model.dtype) == ("eager", torch.bfloat16)
    assert fast.program.head.piece.weights["model.lm_head.weight"].dtype == torch.bfloat16
    assert torch.equal(fast.generate(**inputs), model.float().generate(**inputs))


def test_a_model_that_takes_no_cache_still_scores_and_says_why(capsys):
    sizes = {"hidden_size": 32, "intermediate_size": 8, "head_dim": 8, "num_hidden_layers": 2}
    capped = hf.Gemma2Config(vocab_size=60, **sizes, attn_implementation="eager")
    fast = depthc.compile(hf.Gemma2ForCausalLM(capped), None)
    assert "no block calls scaled_dot_product_attention" in capsys.readouterr().err
    assert fast(**prompts([3])).logits.shape == (1, 3, 60)
    with pytest.raises(InputError, match="cannot generate"):
        fast.generate(**prompts([3]))


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ([Exit(0, None, 0, Hash()), Skip(1, Hash())], "must be per_token"),
        ([Exit(0, Hash(3), 0)], "head=None"),
        ([Skip(1, Hash(), keep=0.5)], "cannot be ranked"),
    ],
)
def test_rules_that_do_not_suit_a_language_model(rules, message):
    captured = decoders.program("llama")
    with pytest.raises(PolicyError, match=message):
        apply_policy(captured, Policy(*rules))
