"""train, Budget, prompts and export, for language models."""

import numpy as np
import pytest
import torch
import transformers as hf

import depthc
from depthc import Budget, Chain, Loop, Policy, Prompted, Skip
from depthc.api import dense_baselines
from depthc.errors import ArtifactError, CaptureError, DataError, PolicyError, TrainingError
from depthc.evaluation.data import read_examples
from depthc.evaluation.language.likelihood import Scored
from depthc.evaluation.language.promise import worst_loss
from depthc.evaluation.promise import Promise
from depthc.fitting.language.pricing import paying_gates
from depthc.fitting.language.reading import Reading
from depthc.fitting.language.texts import split_text
from depthc.fitting.subject import Subject
from depthc.passes.pipeline import finish, place_rules
from depthc.runtime.staged.costs import Costs
from depthc.sources import SourceModel
from depthc.training.lessons import Batch
from depthc.training.relaxed import run_relaxed, straight_through
from tests import decoders
from tests.models import Hash


def test_training_runs_the_program_that_ships():
    rules = Skip("0-1", Hash(), per_token=True), Loop(2, Hash(seed=1), 3, per_token=True)
    program = finish(place_rules(decoders.program("gemma3"), Policy(*rules)))
    inputs = decoders.prompts([9, 6], side="right")
    ((relaxed,),) = run_relaxed(program, inputs, Batch([]), straight_through).answers
    expected = program(inputs).answers[0][inputs["attention_mask"] == 1]
    torch.testing.assert_close(relaxed.squeeze(1), expected, atol=1e-4, rtol=0)


def test_lora_and_gates_reach_a_share_of_the_flops(writer, lines):
    fast = depthc.train(writer, lines, flops=0.7, window=32, learning_rate=2e-3)
    found, holdout = fast.report["training"], fast.report["training"]["holdout"]
    assert found["recipe"]["backbone"] == "lora"
    assert found["flops_share"] == pytest.approx(0.7, abs=0.08)
    assert holdout["perplexity"] < 1.2 * holdout["original_perplexity"]
    (answer,) = fast.predict("12 the c", max_new_tokens=30)
    assert answer["text"].startswith("at ")
    assert len({tuple(path) for path in answer["paths"]}) > 1
    (weights,) = (r for r in Policy.load(fast.folder).rules if isinstance(r, depthc.Weights))
    assert all("_proj.weight" in name for name in weights.tensors)


def test_budget_keeps_its_promise_on_new_text(writer, lines, any_speed):
    fast = depthc.compile(writer, Budget(lines[:500], min_agreement=0.9))
    found = fast.report["budget"]
    assert found["dense_because"] is None and found["flops_share"] < 0.97
    assert found["worst_loss"] <= 0.1
    ids = torch.tensor(fast.encoder.whole("\n".join(lines[500:]))[:2048]).view(-1, 128)
    original = hf.AutoModelForCausalLM.from_pretrained(writer)(ids).logits
    assert (fast(ids).logits.argmax(-1) == original.argmax(-1)).float().mean() > 0.89


class Wave(torch.nn.Module):
    def __init__(self, level):
        super().__init__()
        self.level = level

    def forward(self, hidden):
        return torch.sin(999 * hidden[:, 0, 0]) + self.level


def test_only_the_gates_that_pay_for_their_round_trip_are_kept(writer, lines):
    source = SourceModel.of(writer)
    subject = Subject.of(source, source.capture(None, None), "Budget")
    sample = Reading(subject, split_text(read_examples(lines), None, subject.encoder, 32).fit[:4])
    gates = map(Wave, (0, 0.9, -2))  # Shut for half of the tokens, for few, and for all.
    policy = Policy(*(Skip(block, gate, per_token=True) for block, gate in enumerate(gates, 1)))
    for decision_ms, batch_size, kept in ((0.01, 1, [1, 2]), (0.2, 1, [1]), (0.2, 8, [])):
        chain, *skips = paying_gates(policy, sample, Costs(1, decision_ms, ""), batch_size).rules
        assert ([skip.blocks[0] for skip in skips], 3 in chain.blocks) == (kept, False)


def test_the_bound_covers_the_true_rate_though_a_windows_tokens_go_together():
    rng, zeros, misses = np.random.default_rng(0), np.zeros(100, int), 0
    original = [Scored(*[zeros] * 6)] * 30
    for _ in range(200):
        picks = rng.random((30, 100)) < rng.uniform(0, 0.2, (30, 1))
        scored = [Scored(zeros, zeros, row, zeros, zeros, zeros) for row in picks]
        misses += worst_loss(Promise(0.9, None, 0.95), scored, original) < 0.1
    assert 3 <= misses <= 18


def test_what_cannot_be_trained_is_refused(writer, lines):
    with pytest.raises(TrainingError, match="per_token=True"):
        depthc.train(writer, lines, policy=Skip(1, Hash()))
    with pytest.raises(DataError, match="Too little text"):
        depthc.compile(writer, Budget(lines[:20], max_drop=0.01))


def test_a_prompted_artifact_can_rebuild_its_baseline(writer, tmp_path):
    prompted = Prompted(writer, "1 {text}\n", ["runs", "at"])
    depthc.compile(prompted, "0-2").save(tmp_path / "fast")
    dense, _ = dense_baselines(depthc.load(tmp_path / "fast"), None)
    texts, tokenizer = ["a dog", "the cat sleeps", "{text}"], decoders.tokenizer()
    assert dense.encoder.encode(texts)[2].ids == tokenizer("1 {text}\n")["input_ids"]
    assert dense.task.labels == ["runs", "at"]


def test_a_prompted_classifier_answers_with_the_next_tokens_logits(writer):
    fast = depthc.compile(Prompted(writer, "1 {text}\n", ["1", "a"]), None)
    model, tokenizer = hf.AutoModelForCausalLM.from_pretrained(writer), decoders.tokenizer()
    texts = ["a dog", "the cat sleeps at home"]
    for text, found in zip(
        texts, fast(**fast.encoder.feed(fast.encoder.encode(texts))).logits, strict=True
    ):
        logits = model(**tokenizer(f"1 {text}\n", return_tensors="pt")).logits[0, -1]
        expected = logits[tokenizer.convert_tokens_to_ids(["1", "a"])].detach()
        np.testing.assert_allclose(found, expected, atol=1e-3)
    with pytest.raises(CaptureError, match="a token of its own"):
        Prompted(writer, "{text}\n", ["at", "all"])
    with pytest.raises(CaptureError, match=r"has no \{text\}"):
        Prompted(writer, "Sentiment:", ["a", "b"])


@pytest.mark.parametrize("name", ["gpt2", "gemma3"])
def test_a_chain_saves_as_a_checkpoint_that_generates_with_its_own_cache(name, tmp_path):
    model, chain, inputs = decoders.model(name), Chain("1,0,0,3,2"), decoders.prompts([9, 4])
    depthc.export(model, chain, tmp_path / "chain")
    reloaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "chain")
    options = {"max_new_tokens": 30, "pad_token_id": 0, "use_cache": True}
    expected = depthc.compile(model, chain).generate(**inputs, **options)
    assert torch.equal(reloaded.generate(**inputs, **options), expected)
    assert (model.config.num_hidden_layers, reloaded.config.num_hidden_layers) == (4, 5)
    with pytest.raises(ArtifactError, match="Will not replace"):
        depthc.export(model, chain, tmp_path / "chain")


def test_what_a_checkpoint_cannot_hold_is_refused(tmp_path):
    with pytest.raises(PolicyError, match="cannot hold a Skip"):
        depthc.export(decoders.model("gpt2"), Skip(1, Hash()), tmp_path / "gated")
    config = decoders.CONFIGS["gpt2"]()
    config.scale_attn_by_inverse_layer_idx = True
    with pytest.raises(PolicyError, match="depend on their place"):
        depthc.export(hf.GPT2LMHeadModel(config), "3,2,1,0", tmp_path / "placed")
    assert not list(tmp_path.iterdir())
