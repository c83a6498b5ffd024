"""The evaluator gives what a compiled chain gives, however little it keeps."""

import random

import numpy as np
import pytest
import torch

import depthc
from depthc.backends.target import Target
from depthc.evaluation.data import Columns
from depthc.fitting.products import OneDnnProducts
from depthc.fitting.subject import Subject
from depthc.packaging import package
from depthc.passes.pipeline import apply_policy
from depthc.searching.evaluator import Evaluator
from depthc.searching.reading import read_problem
from depthc.sources import SourceModel
from tests import decoders, models, sentiment

PATHS = [(0, 1, 2, 3), (0, 1, 3), (0, 1, 2, 1, 2, 3), (2, 2, 2)]
QUESTIONS = [
    {"question": "a cat?", "choices": ["runs", "rests a lot", "r"], "answer": 1},
    {"question": "what does a dog do all day?", "choices": ["sleeps", "barks"], "answer": 0},
    {"sentence": "the _ runs far", "choices": ["cat", "old dog"], "answer": 1},
]
SUMS = [{"question": f"add {n} to {n**3}", "answer": "5"} for n in (1, 20, 300)]
TEXTS = ["a fine film", "dull", "the plot was good and the cast was not bad"]


def problem_of(name, data, task=None):
    if name == "bert":
        source = SourceModel(models.model(name), sentiment.tokenizer())
        captured = models.program(name)
    else:
        source = SourceModel(decoders.model(name), decoders.tokenizer())
        captured = decoders.program(name)
    return read_problem(Subject.of(source, captured, "test"), data, None, task, Columns())[0]


@pytest.mark.parametrize(
    ("name", "data", "task"),
    [
        ("bert", TEXTS, None),
        ("gemma3", QUESTIONS, "choice"),
        ("olmoe", QUESTIONS, "letter"),
        ("gpt2", ["some text. " * 30], "perplexity"),
        ("mistral", SUMS, "short-answer"),
    ],
)
def test_each_input_takes_its_own_path(name, data, task):
    problem = problem_of(name, data, task)
    source, rows = problem.subject.source, range(len(problem.prompts))
    expected = {}
    for path in PATHS:
        build = Target("torch").build(
            apply_policy(problem.subject.captured, depthc.Policy.of(path))
        )
        chain = package(build, depthc.Policy(), source, {})
        expected[path] = problem.served(chain, rows)[0]
    assert len(set(map(str, expected.values()))) > 1
    for most_bytes in (1e9, 20_000, 0):
        evaluator = Evaluator(problem, most_bytes)
        for turn in range(len(PATHS)):
            paths = {row: PATHS[(row + turn) % len(PATHS)] for row in rows}
            for row, answer in evaluator.run(paths).items():
                assert answer.value == expected[paths[row]][row]
            assert evaluator.tree.bytes <= most_bytes


def test_no_prefix_and_no_path_runs_twice():
    evaluator, rng = Evaluator(problem_of("bert", TEXTS), 1e9), random.Random(0)
    paths = [tuple(rng.choices(range(3), k=rng.randint(1, 4))) for _ in range(40)]
    for path in paths:
        evaluator.run({0: path, 2: path})
    prefixes = {path[: end + 1] for path in paths for end in range(len(path))}
    assert evaluator.cost["blocks"] == 2 * len(prefixes)
    assert evaluator.cost["paths"] == 2 * len(set(paths))


def test_choices_share_their_prompt():
    evaluator = Evaluator(problem := problem_of("llama", QUESTIONS, "letter"), 1e9)
    evaluator.run({0: PATHS[0]})
    (text, _, _) = problem.texts(0)
    assert evaluator.cost["flops"] == pytest.approx(
        problem.model.trace([text], logits_to_keep=2).flops[0], rel=0.01
    )


@pytest.mark.parametrize(("name", "data"), [("bert", TEXTS), ("llama", QUESTIONS)])
def test_samples_follow_the_models_own_probabilities(name, data):
    evaluator, paths = (
        Evaluator(problem_of(name, data, "letter" if name == "llama" else None), 1e9),
        {1: PATHS[0]},
    )
    likeliest = evaluator.run(paths)[1]
    draws = evaluator.sample(paths, np.random.default_rng(0))
    hits = np.mean([next(draws)[0].value == likeliest.value for _ in range(1500)])
    assert likeliest.confidence < 0.97 and hits == pytest.approx(likeliest.confidence, abs=0.04)


def test_large_products_give_the_same_on_another_library():
    x, weight, bias = torch.randn(5, 1, 300), torch.randn(256, 300), torch.randn(256)
    with OneDnnProducts():
        found = torch.ops.aten.linear.default(x, weight, bias)
    torch.testing.assert_close(found, x @ weight.T + bias, atol=1e-3, rtol=0)
