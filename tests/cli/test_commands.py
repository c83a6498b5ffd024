import json
import subprocess
import sys

import pytest

from depthc import compile as compile_
from tests import sentiment
from tests.sentiment import write_rows


def test_the_main_job(depthc, model_folder, tmp_path, any_speed):
    data = write_rows(tmp_path / "data.jsonl", sentiment.rows(800, seed=1))
    test = write_rows(
        tmp_path / "test.jsonl", [*sentiment.rows(99, seed=2), {"text": "bad " * 99, "label": 0}]
    )
    fast = tmp_path / "fast"
    status, out, err = depthc("compile", model_folder, "--data", data, "-o", fast)
    assert status == 0
    assert "at least 98% agreement with the original, at 95% confidence" in out
    assert "Running the model" in err

    status, out, err = depthc("run", fast, "--data", test)
    answers = [json.loads(line) for line in out.splitlines()]
    assert len(answers) == 100
    assert set(answers[0]) == {"label", "score", "path"}
    assert "1 of 100 texts were cut to 64 tokens" in err

    status, out, _ = depthc("bench", fast, "--data", test, "--json", "--rounds", 2)
    results = json.loads(out)
    depth = sum(len(answer["path"]) for answer in answers) / 100
    assert results["work"]["compiled"]["mean_blocks"] == depth < sentiment.DEPTH
    assert results["work"]["dense"]["mean_blocks"] == sentiment.DEPTH
    truth = [sentiment.LABELS[json.loads(line)["label"]] for line in test.read_text().splitlines()]
    right = sum(answer["label"] == label for answer, label in zip(answers, truth, strict=True))
    assert results["quality"]["compiled"]["score"] == right / 100
    assert [timing["batch_size"] for timing in results["latency"]] == [1, 32]
    p50 = results["latency"][0]["dense"]["p50_ms"]
    assert 0 < p50["low"] <= p50["median"] <= p50["high"]
    assert results["peak_memory_bytes"]["compiled"] > (fast / "model.onnx.data").stat().st_size

    status, out, _ = depthc("bench", fast, "--data", test, "--baseline", fast, "--rounds", 1)
    assert (status, "100.00%" in out, "batch 32 p95" in out) == (0, True, True)
    assert "Promise: at least 98%" in depthc("inspect", fast)[1]

    quick = ["--data", test, "--rounds", 1, "--timed-rows", 4]
    status, _, err = depthc("bench", fast, *quick, "--baseline", fast, "--max-latency-ms", 0)
    assert (status, "At batch 1 the best round took" in err) == (1, True)
    other = compile_(sentiment.untrained(), "0", processor=sentiment.tokenizer())
    status, out, err = depthc("bench", fast, *quick, "--baseline", other.folder, "--json")
    assert (status, json.loads(out)["promise"]["verdict"]) == (1, "broken")
    assert "breaks the promise" in err


def test_a_given_chain(depthc, model_folder, tmp_path):
    assert "6 blocks in bert.encoder.layer" in depthc("inspect", model_folder)[1]
    fast = tmp_path / "fast"
    depthc("compile", model_folder, "--policy", "0,(2-3)x2", "--precision", "int8", "-o", fast)
    assert json.loads(depthc("run", fast, "a good film")[1])["path"] == [0, 2, 3, 2, 3]


def test_bench_refuses_a_source_that_has_changed(depthc, tmp_path):
    source, fast = tmp_path / "model", tmp_path / "fast"
    sentiment.model().save_pretrained(source)
    sentiment.tokenizer().save_pretrained(source)
    depthc("compile", source, "-o", fast)
    type(sentiment.model())(sentiment.model().config).save_pretrained(source)
    status, _, err = depthc("bench", fast, "--data", write_rows(tmp_path / "a.jsonl", ["good"]))
    assert (status, "not those that were compiled" in err, "--baseline" in err) == (2, True, True)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("compile MODEL -o OUT --policy 0-6", "Block 6 is out of range"),
        ("compile MODEL -o OUT --policy 3-1", "reversed"),
        ("compile MODEL -o OUT --policy missing.safetensors", "no policy file"),
        ("compile MODEL -o OUT --data missing.csv", "Cannot read missing.csv"),
        ("compile MODEL -o OUT --data a.csv --policy 0", "not both"),
        ("compile MODEL -o OUT --min-agreement 0.9", "--min-agreement applies to fitting"),
        ("compile MODEL -o OUT --tune", "--tune applies to fitting"),
        ("compile MODEL -o OUT --point 3", "--point needs --policy"),
        ("compile MODEL -o OUT --policy 0-2 --point 3", "no curve"),
        ("train MODEL -o OUT --data missing.csv", "Cannot read missing.csv"),
        ("compile MODEL -o MODEL", "Will not replace"),
        ("compile ./no/such/model -o OUT", "Cannot load the model"),
        ("run MODEL text", "not a depthc artifact"),
        ("run OUT", "one of the two"),
    ],
)
def test_a_mistake_gets_a_message_and_status_2(depthc, model_folder, tmp_path, command, message):
    places = {"MODEL": model_folder, "OUT": tmp_path / "out"}
    status, out, err = depthc(*(places.get(word, word) for word in command.split()))
    assert (status, out) == (2, "")
    assert message in err
    assert not (tmp_path / "out").exists()


def test_help_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "depthc", "--help"]
    ran = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "compile" in ran.stdout
    assert "torch" not in ran.stderr
