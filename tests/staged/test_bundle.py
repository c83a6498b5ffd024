import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import depthc
from depthc import Budget, Skip
from depthc.errors import ArtifactError, DataError
from depthc.runtime import edge
from depthc.runtime.board import describe_board
from depthc.runtime.samples import Samples
from tests import decoders, models, sentiment

JETSON = "jetson-xavier-nx"
OLD_PYTHON = Path(
    os.environ.get("DEPTHC_PYTHON38", Path(__file__).parents[2] / ".venv/py38/bin/python")
)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("edge")
    for name, policy in (("fast", Skip("1-2", models.LongerThan(15))), ("dense", None)):
        settings = {"target": JETSON, "precision": "fp16", "processor": sentiment.tokenizer()}
        depthc.compile(models.model("bert"), policy, **settings).save(folder / name)
    depthc.bundle(
        folder / "fast", sentiment.texts(24, 0), folder / "bundle", baseline=folder / "dense"
    )
    return folder / "bundle"


@pytest.mark.skipif(not OLD_PYTHON.exists(), reason="needs Python 3.8: scripts/setup-python38")
def test_a_bundle_verifies_and_benchmarks_on_python_38_with_numpy_and_the_engine(bundle, tmp_path):
    def python(*arguments):
        return subprocess.run(
            [OLD_PYTHON, "-E", *arguments], cwd=tmp_path, capture_output=True, text=True
        )

    assert all(
        python("-c", f"import {name}").returncode for name in ("torch", "tokenizers", "depthc")
    )
    done = python(bundle, "--engine", "onnxruntime", "--rounds", "1")
    assert done.returncode == 0 and done.stdout.count("verified") == 2, done.stderr
    found = json.loads((tmp_path / "bench.json").read_text())
    assert found["environment"]["python"].startswith("3.8.")
    assert [timing["batch_size"] for timing in found["latency"]] == [1, 8]
    assert {"compiled", "single", "dense", "speedup", "costs"} <= set(found["latency"][0])
    assert Budget(["a text"], costs=tmp_path / "bench.json").costs.block_ms > 0


def test_the_bundles_runtime_is_a_copy_of_ours_and_load_never_runs_it(bundle, tmp_path):
    ours = Path(depthc.__file__).parent
    for file in (bundle / "depthc").rglob("*.py"):
        assert file.read_bytes() == (ours / file.relative_to(bundle / "depthc")).read_bytes()
    depthc.load(bundle / "artifact", engine="onnxruntime").predict("good")
    files = (getattr(module, "__file__", None) for module in list(sys.modules.values()))
    assert not any(str(bundle) in str(file) for file in files)
    with pytest.raises(ArtifactError, match="Will not replace"):
        depthc.bundle(bundle / "artifact", ["good"], bundle)


def test_a_wrong_answer_on_the_device_fails_the_check(bundle, monkeypatch):
    samples = Samples.read(bundle)
    samples.expected[3]["logits"] += 1
    monkeypatch.setattr(Samples, "read", lambda folder: samples)
    assert not edge.measure(bundle, "onnxruntime", 1, 1)["verified"]


def test_a_language_models_bundle_checks_a_step_of_decoding(tmp_path):
    settings = {"target": "tensorrt", "processor": decoders.tokenizer()}
    depthc.compile(decoders.model("llama"), Skip(1, models.gate()), **settings).save(
        tmp_path / "fast"
    )
    depthc.bundle(tmp_path / "fast", ["a cat", "the dog runs"], tmp_path / "bundle")
    found = edge.measure(tmp_path / "bundle", "onnxruntime", 1, 1)
    assert found["verified"] and set(found["checks"]) == {"staged", "single"}


def test_only_gates_that_pay_on_the_device_are_kept(tmp_path):
    def fitted(decision_ms, curve=None):
        costs = {"block_ms": 1, "decision_ms": decision_ms, "engine": "a board"}
        (tmp_path / "costs.json").write_text(
            json.dumps({"latency": [{"batch_size": 1, "costs": costs}]})
        )
        budget = Budget(sentiment.texts(1000, 1), costs=tmp_path / "costs.json", curve=curve)
        return depthc.compile(
            sentiment.model(), budget, processor=sentiment.tokenizer(), target=JETSON
        )

    cheap = fitted(0.01)
    assert "exit with" in str(cheap.program)
    assert "estimated from costs of a board" in " ".join(cheap.report["budget"]["summary"])
    assert "its speed" in fitted(20, curve=cheap.folder).report["budget"]["dense_because"]
    (tmp_path / "costs.json").write_text("{}")
    with pytest.raises(DataError, match="holds no costs"):
        Budget(["a text"], costs=tmp_path / "costs.json")


def test_a_boards_clocks_and_temperatures_are_read(tmp_path):
    files = {
        "class/devfreq/17000000.gv11b/cur_freq": "1109250000\n",
        "devices/system/cpu/cpu0/cpufreq/scaling_cur_freq": "1907200\n",
        "class/thermal/thermal_zone1/type": "GPU-therm\n",
        "class/thermal/thermal_zone1/temp": "41500\n",
        "class/thermal/thermal_zone2/type": "off\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    found = describe_board(tmp_path)
    assert found["clocks_mhz"] == {"17000000.gv11b": 1109.25, "cpu0": 1907.2}
    assert found["temperatures_c"] == {"GPU-therm": 41.5}


def test_the_commands_compile_run_bench_and_bundle(depthc, model_folder, write, tmp_path):
    data, fast = write(sentiment.rows(9, 2)), tmp_path / "fast"
    options = "--target", JETSON, "--max-batch", 4, "--max-length", 32, "--batch-size", 2
    assert depthc("compile", model_folder, "--policy", "0-3", "-o", fast, *options)[0] == 0
    on_cpu = "--engine", "onnxruntime"
    assert json.loads(depthc("run", fast, "good", *on_cpu, "--lowering", "single")[1])["path"] == [
        0,
        1,
        2,
        3,
    ]
    found = json.loads(depthc("bench", fast, "--data", data, "--json", "--rounds", 1, *on_cpu)[1])
    assert found["work"]["dense"]["mean_blocks"] == 6 and "costs" in found["latency"][1]
    assert depthc("bundle", fast, "--data", data, "-o", tmp_path / "bundle")[0] == 0
    files = tmp_path / "here.json", tmp_path / "board.json"
    board = edge.measure(tmp_path / "bundle", "onnxruntime", 1, 1)
    board["environment"]["power_mode"] = "<b>15W"
    for file, results in zip(files, (found, board), strict=True):
        file.write_text(json.dumps(results))
    page = depthc("report", fast, *files)[1]
    assert page.count("compiled, in one engine") == 2 and "power mode: &lt;b&gt;15W" in page
    files[0].write_text(json.dumps(found | {"artifact": "0"}))
    assert "of another artifact" in depthc("report", fast, files[0])[2]
