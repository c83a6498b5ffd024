"""Our scorers against transformers and lm-eval, and the commands that use them."""

import json
import random

import numpy as np
import pytest
import torch
import transformers as hf

import depthc as library
from depthc.errors import DataError
from depthc.evaluation.language.answers import final_answer, same_answer
from depthc.evaluation.language.tasks import read_task, scorer
from tests import decoders
from tests.models import Hash

CHOICES = ["the cat runs", "a dog", "at", "sleeps all day.", "x", "home home"]


def questions(count):
    rng = random.Random(0)
    return [
        {"question": f"{n} a dog?", "choices": rng.sample(CHOICES, 2 + n % 3), "answer": n % 2}
        for n in range(count)
    ]


def test_perplexity_is_what_transformers_finds(writer, artifact, lines, write):
    fast, model = library.load(artifact), hf.AutoModelForCausalLM.from_pretrained(writer)
    task = read_task(write([{"text": line} for line in ["", *lines[:20]]]), fast)
    assert sum(len(row) - 1 for row in task.rows) == len("\n".join(lines[:20]))
    rows = [torch.tensor([row]) for row in task.rows]
    losses = [model(row, labels=row).loss.item() for row in rows]
    expected = np.exp(np.average(losses, weights=[len(row) - 1 for row in task.rows]))
    assert task.run(fast).figures["perplexity"] == pytest.approx(expected, rel=1e-4)


def test_a_gate_that_reads_the_prompt_cannot_see_what_is_scored():
    policy = library.Policy(*(library.Skip(block, Hash(seed=block)) for block in range(4)))
    score = scorer(library.compile(decoders.model("llama"), policy))
    endings = np.random.default_rng(0).integers(3, 60, (8, 9)).tolist()
    scored = score([(prompt, [9, 8, *end]) for prompt in ([5, 6, 7], [11]) for end in endings])
    (alone,) = score([([5, 6, 7], [9, 8])])
    for one in scored[:8]:
        np.testing.assert_allclose(one.log_probabilities[:2], alone.log_probabilities, atol=1e-4)
        assert (one.route == alone.route[0]).all()
    assert (scored[8].route != alone.route[0]).any()


def test_lm_eval_scores_an_artifact_as_it_does_the_original_and_as_we_do(writer, artifact, write):
    from lm_eval import evaluator, tasks
    from lm_eval.models.huggingface import HFLM

    from depthc.harness import DepthcLM

    file = write(questions(12))
    source = {"dataset_path": "json", "test_split": "train", "doc_to_target": "answer"}
    source |= {"dataset_kwargs": {"data_files": str(file), "cache_dir": str(file.parent)}}
    source |= {"doc_to_text": "Question: {{question}}\nAnswer:"}
    kinds = {
        "multiple_choice": {"doc_to_choice": "choices"},
        "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "{{question * 30}}"},
        "generate_until": {"generation_kwargs": {"until": ["."], "max_gen_toks": 30}},
    }
    configs = [{**source, "task": k, "output_type": k, **more} for k, more in kinds.items()]
    ours, theirs = (
        evaluator.evaluate(
            lm, tasks.TaskManager(include_defaults=False).load(configs), bootstrap_iters=0
        )
        for lm in (
            DepthcLM(artifact),
            HFLM(str(writer), device="cpu", prefix_token_id=decoders.END),
        )
    )
    for kind in kinds:
        for mine, wanted in zip(ours["samples"][kind], theirs["samples"][kind], strict=True):
            found, expected = (np.ravel(one["filtered_resps"]).tolist() for one in (mine, wanted))
            assert found == (expected if "until" in kind else pytest.approx(expected, rel=1e-3))
    fast, scores = library.load(artifact), ours["results"]["multiple_choice"]
    figures = read_task(file, fast).run(fast).figures
    assert figures["accuracy"] == pytest.approx(scores["acc,none"])
    assert figures["accuracy_by_length"] == pytest.approx(scores["acc_norm,none"])


def test_a_blank_is_filled_in_and_letters_are_listed(artifact, write):
    rows = [{"Sentence": "7 _ sleeps at home", "choices": ["a dog", "xq zz"], "answer": "A"}]
    fast = library.load(artifact)
    task = read_task(write(rows), fast)
    assert task.rows[0].by_likelihood()[1] == ("7 xq zz", " sleeps at home")
    assert task.rows[0].by_letter()[1] == ("7 _ sleeps at home\nA. a dog\nB. xq zz\nAnswer:", " B")
    assert task.run(fast).figures == {"accuracy": 1, "questions": 1}


@pytest.mark.parametrize(
    ("solution", "key", "right"),
    [
        ("So 3 + 1,200 = $1,203.", "1203", True),
        ("It is 18.0\n#### 18\nIn 2 days", "18", True),
        ("9-3 is 6, and 5-7", "-7", False),
        ("\\boxed{1} or \\boxed{\\dfrac{1}{2}}. 4", "0.5", True),
        ("\\boxed{(3, \\frac\\pi2)}", "\\left( 3, \\frac\\pi2 \\right)", True),
        ("\\boxed{\\text{Evelyn}}", "Evelyn", True),
        ("\\boxed{\\frac{1}{0}}", "0", False),
        ("no idea", "0", False),
    ],
)
def test_final_answers(solution, key, right):
    assert same_answer(final_answer(solution), key) == right


@pytest.mark.parametrize(
    ("row", "name", "message"),
    [
        (
            {"question": "q", "choices": ["a", "b"], "answer": 2},
            None,
            "line 1: the answer 2 is not",
        ),
        ({"question": "q", "answer": "1"}, "letter", "expected a list of 2 to 26"),
        ({"text": "q"}, "answer", "expected 'answer'"),
        ({"text": "q"}, "cloze", "No task 'cloze'"),
        (" ", None, "no text to predict"),
    ],
)
def test_bad_rows_are_named(artifact, write, row, name, message):
    with pytest.raises(DataError, match=message):
        read_task(write([row]), library.load(artifact), name)


def test_compile_run_and_bench_from_the_command_line(depthc, writer, artifact, write, tmp_path):
    fast = tmp_path / "fast"
    assert depthc("compile", writer, "--policy", "0,2", "--precision", "int8", "-o", fast)[0] == 0
    status, out, _ = depthc("run", artifact, "1 the c", "22 a d", "--stop", " ")
    answers = [json.loads(line) for line in out.splitlines()]
    assert [(a["text"], a["stop"]) for a in answers] == [
        ("at", "stop_string"),
        ("og", "stop_string"),
    ]
    sampled = ("run", fast, "hi", "--chat", "--temperature", 2, "--seed", 1, "--max-new-tokens", 9)
    answer = json.loads(depthc(*sampled)[1])
    assert (len(answer["tokens"]), answer["path"]) == (9, [0, 2])
    assert depthc(*sampled, "--stream")[1] == answer["text"] + "\n"
    assert depthc("run", fast, "")[::2] == (2, "depthc: The prompt is empty; give some text.\n")

    problems = write([{"problem": f"{n}?", "answer": "1", "level": 1 + n % 2} for n in range(3)])
    brief = ("--baseline", artifact, "--rounds", 1)
    status, out, _ = depthc("bench", fast, "--data", problems, *brief)
    assert status == 0
    assert "level 2" in out and "batch 3 decode" in out
    asked = ("--data", write(questions(9)), "--task", "letter", "--limit", 4, "--json")
    results = json.loads(depthc("bench", fast, *asked, *brief)[1])
    assert results["quality"]["compiled"]["questions"] == 4
    assert [work["mean_blocks"] for work in results["work"].values()] == [2, 4]
    assert 1.5 < results["ideal_speedup"] < 2
