import itertools
import json
import sqlite3
import subprocess
import sys

import pytest
import torch

import depthc
from depthc import Chain, Policy, WindowRouter
from depthc.errors import DataError, SearchError
from depthc.searching.journal import Journal
from depthc.spans import parse_blocks
from tests import models, sentiment
from tests.searching.test_evaluator import QUESTIONS

FIVE = {"original", "held_out"} | {f"{n}_with_answer_key" for n in ("search", "random", "sampling")}


@pytest.fixture(scope="module")
def rows():
    return sentiment.rows(60, seed=5)


def search(data, model=None, **settings):
    model = model or models.model("bert")
    return depthc.search(model, data, processor=sentiment.tokenizer(), **settings)


def figures(report):
    return {name: report[name] for name in ("accuracy", "best_path", "pareto", "usage", "changes")}


def test_the_search_finds_the_true_pareto_set(rows):
    data, model, tokenizer = rows[:16], models.model("bert"), sentiment.tokenizer()
    found = search(data, holdout=rows[50:], space="skip", simulations=99, controls=False)
    together = search(data, holdout=rows[50:], space="skip", scope="dataset", simulations=99)
    inputs = tokenizer([row["text"] for row in data], padding=True, return_tensors="pt")
    labels, right = torch.tensor([row["label"] for row in data]), {}
    for size in range(1, models.DEPTH + 1):
        for path in itertools.combinations(range(models.DEPTH), size):
            hidden = model.bert.embeddings(inputs["input_ids"])
            for block in path:
                hidden = model.bert.encoder.layer[block](
                    hidden, inputs["attention_mask"][:, None, None] > 0
                )
            right[path] = model.classifier(model.bert.pooler(hidden)).argmax(1) == labels

    def front(reward):
        best = {n: max(reward(p) for p in right if len(p) == n) for n in range(1, 5)}
        return [(n, r) for n, r in best.items() if all(r > best[m] for m in range(1, n))]

    def listed(points):
        return [(len(parse_blocks(point["path"])), point["reward"]) for point in points]

    assert any(len(line["pareto"]) > 1 for line in found.paths)
    few = search(data, simulations=2, controls=False).paths
    assert {line["path"] for line in few if not line["reward"]} == {"0-3"}
    for line in found.paths:
        assert listed(line["pareto"]) == front(lambda path: right[path][line["input"]])  # noqa: B023
    searched = [line["input"] for line in found.paths]
    assert listed(together.report["pareto"]) == front(
        lambda path: int(right[path][searched].sum()) / len(searched)
    )


def test_the_command_writes_controls_policies_and_plots(depthc, writer, write, tmp_path):
    levels = ["$\\frac{1$", "<b>2</b>"]
    data = [
        {**question, "level": levels[n % 2], "choices": [f"{c} {n}" for c in question["choices"]]}
        for n, question in enumerate(QUESTIONS * 3)
    ]
    out = tmp_path / "found"
    status, printed, _ = depthc(
        "search", writer, "--data", write(data), "-o", out, "--simulations", 9
    )
    report = json.loads((out / "report.json").read_text())
    assert status == 0 and printed.count("(upper bound)") == 3
    assert set(report["accuracy"]) >= FIVE and set(report["by_level"]) == set(levels)
    for name, share in report["accuracy"].items():
        low, high = report["accuracy_intervals"][name]
        assert 0 <= low <= share <= high <= 1 and low < high
        assert share >= report["accuracy"]["original"] or name not in report["upper_bounds"]
    assert report["inputs"] == {"searched": 6, "held_out": 3} and report["cost"]["paths"] == 60
    assert "<b>" not in (out / "report.html").read_text() + (out / "analyses.svg").read_text()
    chain = tmp_path / "chain"
    assert depthc("compile", writer, "--policy", out / "best.safetensors", "-o", chain)[0] == 0
    assert Policy.load(chain).rules == [Chain(report["best_path"])]


@pytest.mark.parametrize("reward", ["agreement", "confidence", "self-consistency"])
def test_a_reward_without_labels_never_reads_them(reward, rows):
    data, settings = rows[:12], {"reward": reward, "simulations": 8}
    labelled, bare = search(data, **settings), search([row["text"] for row in data], **settings)
    assert labelled.paths == bare.paths and bare.report["accuracy"] is None
    accuracy = labelled.report["accuracy"]
    assert accuracy["search"] <= accuracy["search_with_answer_key"]
    assert (bare.report["agreement"]["search"] == 1) == (reward == "agreement")


def test_a_regressor_is_right_within_a_tolerance_and_has_no_confidence(rows):
    shorter = depthc.compile(
        sentiment.regressor(), "0-1", processor=sentiment.tokenizer(), target="torch"
    )
    data = [row | {"label": shorter.predict(row["text"])[0]["score"]} for row in rows[:18]]
    accuracy = search(data, sentiment.regressor(), simulations=20).report["accuracy"]
    assert accuracy["sampling_with_answer_key"] == accuracy["original"]
    assert accuracy["original"] < accuracy["search_with_answer_key"]
    with pytest.raises(SearchError, match="no confidence"):
        search(data, sentiment.regressor(), reward="confidence")


def test_routers_learn_the_searched_paths(rows):
    found = search(sentiment.rows(150, seed=6), sentiment.model(), method="dr-llm", simulations=12)
    report, answers = found.report, found.routers.predict([row["text"] for row in rows])
    assert report["routers"]["mean_blocks"] < 0.75 * report["blocks"]
    assert report["accuracy"]["routers"] > report["accuracy"]["original_held_out"] - 0.15
    for row, answer in zip(rows[:5], answers, strict=False):
        assert found.routers.predict(row["text"])[0]["path"] == answer["path"]
    assert len(Policy.load(found.routers.folder).rules) == report["blocks"]


def test_a_router_averages_windows_of_real_tokens():
    hidden = torch.arange(20.0).expand(2, 20).unsqueeze(-1)
    mask = torch.stack([torch.arange(20) < 16, torch.arange(20) >= 17])
    pooled, present = WindowRouter(1).windows(hidden, mask)
    assert pooled[..., 0].tolist() == [[n + 0.5 for n in range(0, 16, 2)], [17, 18, 19, *[0] * 5]]
    assert present.sum((1, 2)).tolist() == [8, 3]


@pytest.mark.parametrize("scope", ["input", "dataset"])
def test_a_stopped_search_resumes_to_the_same_result(scope, rows, tmp_path, monkeypatch):
    settings = {"simulations": 6, "scope": scope}
    whole, store = search(rows, **settings), Journal._store

    def stop_after_one(journal, entries):
        store(journal, entries)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Journal, "_store", stop_after_one)
        search(rows, output=tmp_path, **settings)
    with pytest.raises(SearchError, match="simulations 6, not 7"):
        search(rows, output=tmp_path, **settings | {"simulations": 7})
    with pytest.raises(SearchError, match=r"data '\w+', not"):
        search(rows[1:], output=tmp_path, **settings)
    assert (
        len(sqlite3.connect(tmp_path / "journal.sqlite").execute("select * from work").fetchall())
        == 2
    )
    resumed = search(rows, output=tmp_path, **settings)
    assert resumed.report["resumed"] and figures(resumed.report) == figures(whole.report)


@pytest.mark.slow
def test_two_processes_give_what_one_does(model_folder, rows, write, tmp_path):
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu"]
    launch += ["--num_processes=2", "--main_process_port=0", "-m", "depthc", "search", model_folder]
    launch += ["--data", write(rows), "-o", tmp_path / "two", "--simulations=6"]
    done = subprocess.run(launch, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0 and done.stdout.count("Saved to") == 1, done.stderr
    report = json.loads((tmp_path / "two" / "report.json").read_text())
    alone = depthc.search(model_folder, rows, simulations=6).report
    assert report["processes"] == 2 and figures(report) == figures(alone)


def test_bad_input_is_refused(writer, rows, tmp_path):
    with pytest.raises(SearchError, match="simulations must be a whole number from 1"):
        search(rows, simulations=0)
    with pytest.raises(DataError, match=r"data\[1\]: the answer 'E' is not among the 2 choices"):
        depthc.search(writer, [QUESTIONS[0], QUESTIONS[1] | {"answer": "E"}])
    with pytest.raises(SearchError, match="no answer key"):
        search(["good", "bad"], reward="answer-key")
    with pytest.raises(DataError, match="No input is left"):
        search(["good", "good"])
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(SearchError, match="Will not write"):
        search(rows, output=tmp_path)
