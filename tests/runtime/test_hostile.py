"""Files that are damaged on purpose, many threads, and saves that are cut short."""

import concurrent.futures
import contextlib
import json
import random
import resource
import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch

import depthc
from depthc import DepthcError
from depthc.errors import ArtifactError, BackendError, InputError, SearchError, TrainingError
from depthc.runtime.manifest import Manifest, _content_checksum
from depthc.searching.journal import Journal
from tests import models, sentiment

ODD = [None, -1, 0, 2**70, 1e308, "", "../x", "\0", [], {}, True, [[]], {"a": 1}, [None]]


@pytest.fixture
def saved(gated, tmp_path):
    gated.save(tmp_path / "fast")
    return tmp_path / "fast"


def mutated(document, rng):
    """A copy in which one value, at any depth, is replaced or gone."""
    holder = document = json.loads(json.dumps(document))
    while True:
        key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not (isinstance(holder[key], dict | list) and holder[key] and rng.random() < 0.8):
            break
        holder = holder[key]
    holder[key] = rng.choice(ODD)
    if rng.random() < 0.15:
        del holder[key]
    return document


def test_a_fuzzed_manifest_gives_only_our_errors(saved):
    whole, rng, opened = json.loads((saved / "manifest.json").read_text()), random.Random(0), 0
    for _ in range(500):
        content = mutated(whole, rng)
        body = {
            key: item for key, item in content.items() if key not in ("checksum", "depthc_format")
        }
        (saved / "manifest.json").write_text(
            json.dumps(content | {"checksum": _content_checksum(body)})
        )
        with contextlib.suppress(DepthcError):
            opened += len(depthc.load(saved, threads=1).predict(["a fine film"]))
    assert 0 < opened < 250


def test_a_fuzzed_policy_gives_only_our_errors(tmp_path):
    file, rng, opened = tmp_path / "policy.safetensors", random.Random(0), 0
    gate = depthc.SemanticGate(models.WIDTH)
    rules = [
        depthc.Chain("0-3"),
        depthc.Skip(0, gate, keep=0.5),
        depthc.Loop(1, gate, 2),
        depthc.Merge(2, 0.5),
    ]
    depthc.Policy(*rules, depthc.Exit(0, models.gate(3), 1), depthc.Retry(2)).save(file)
    with safetensors.safe_open(file, "pt") as stored:
        header = json.loads(stored.metadata()["depthc_policy"])
    weights = safetensors.torch.load(file.read_bytes())
    for _ in range(500):
        safetensors.torch.save_file(
            weights, file, {"depthc_policy": json.dumps(mutated(header, rng))}
        )
        with contextlib.suppress(DepthcError):
            opened += bool(depthc.Policy.load(file))
    assert 0 < opened < 250


def test_a_link_out_of_the_folder_is_not_followed(saved, tmp_path):
    (saved / "tokenizer.json").rename(tmp_path / "elsewhere")
    (saved / "tokenizer.json").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(ArtifactError, match="link to a file outside"):
        depthc.load(saved)


@pytest.mark.parametrize("absolute", [False, True])
def test_a_graph_cannot_name_weights_outside_the_folder(saved, tmp_path, absolute):
    (tmp_path / "weights").write_bytes((saved / "model.onnx.data").read_bytes())
    graph = onnx.load(saved / "model.onnx", load_external_data=False)
    for entry in (
        e for w in graph.graph.initializer for e in w.external_data if e.key == "location"
    ):
        entry.value = str(tmp_path / "weights") if absolute else "../weights"
    (saved / "model.onnx").write_bytes(graph.SerializeToString())
    Manifest.read(saved).write(saved)
    with pytest.raises(BackendError, match="cannot load"):
        depthc.load(saved)


def test_a_models_own_code_runs_only_when_asked(tmp_path, depthc, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules")
    )
    sentiment.untrained(num_hidden_layers=2).save_pretrained(tmp_path)
    own = {"AutoConfig": "own.Config", "AutoModelForSequenceClassification": "own.Own"}
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"model_type": "own", "auto_map": own, "architectures": ["Own"]})
    )
    (tmp_path / "own.py").write_text(
        f"import transformers\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Config(transformers.BertConfig):\n    model_type = 'own'\n"
        "class Own(transformers.BertForSequenceClassification):\n    config_class = Config\n"
    )
    status, _, errors = depthc("inspect", tmp_path)
    assert (status, "--trust-remote-code" in errors, (tmp_path / "ran").exists()) == (
        2,
        True,
        False,
    )
    assert "2 blocks" in depthc("inspect", tmp_path, "--trust-remote-code")[1]


def test_input_past_a_limit_is_refused(gated):
    with pytest.raises(InputError, match="the most is 1,000,000"):
        gated.predict(["a " * 600_000])
    with pytest.raises(InputError, match="1,048,576 entries at most"):
        gated(input_ids=np.ones((40_000, 30), np.int64))


def test_many_threads_get_one_threads_answers(saved):
    texts = sentiment.texts(400, 0)
    expected, fast = depthc.load(saved).predict(texts, batch_size=1), depthc.load(saved)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert [answer for (answer,) in pool.map(fast.predict, texts)] == expected


def test_a_kill_during_a_save_leaves_an_artifact_that_opens(saved, gated):
    code = "import sys, depthc\nfast = depthc.load(sys.argv[1])\n"
    code += "print(flush=True)\nwhile True: fast.save(sys.argv[2])"
    for delay in (0.003, 0.011, 0.03):
        with subprocess.Popen(
            [sys.executable, "-c", code, gated.folder, saved], stdout=subprocess.PIPE
        ) as saver:
            saver.stdout.readline()
            time.sleep(delay)
            saver.kill()
        assert depthc.load(saved).predict("a film") == gated.predict("a film")


@contextlib.contextmanager
def files_of_at_most(size):
    """Writes past that size fail, as they do on a full disk."""
    limits, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_leaves_the_earlier_checkpoint(tmp_path):
    checkpoint = depthc.Checkpoints(tmp_path).of_run("a run")
    checkpoint.save({"weights": torch.ones(3)})
    with files_of_at_most(50_000), pytest.raises(TrainingError, match="Free some space"):
        checkpoint.save({"weights": torch.zeros(100_000)})
    assert checkpoint.read()["weights"].tolist() == [1, 1, 1]


def test_a_full_disk_leaves_a_searchs_earlier_work(tmp_path):
    with files_of_at_most(50_000), pytest.raises(SearchError, match="Free some space"):
        Journal(tmp_path, {}).map("parts", [1, 100_000], lambda size: "x" * size)
    assert Journal(tmp_path, {}).map("parts", [1, 2], lambda size: size) == ["x", 2]
