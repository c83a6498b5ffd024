import json

import numpy as np
import pytest

from tests import sentiment
from tests.sentiment import write_rows


def findings(folder):
    return json.loads((folder / "report.json").read_bytes())["budget"]


@pytest.mark.slow
def test_one_tuned_fit_serves_other_points_and_promises(
    depthc, model_folder, tmp_path, any_speed, monkeypatch
):
    monkeypatch.setattr("depthc.fitting.row_exits.ENOUGH_TOKENS", 0)
    monkeypatch.setattr("depthc.fitting.exits._LEAST_STEPS", 40)
    monkeypatch.setattr("depthc.fitting.tuning._JOINT_EPOCHS", 0.2)
    data = write_rows(tmp_path / "data.jsonl", sentiment.rows(500, seed=1))
    fast, boldest, other = (tmp_path / name for name in ("fast", "boldest", "other"))
    assert depthc("compile", model_folder, "--data", data, "--tune", "-o", fast)[0] == 0
    assert not (tmp_path / "fast.checkpoints").exists()
    last = findings(fast)["curve"][-1]["point"]
    assert "agreement" in depthc("inspect", fast)[1]

    _, out, _ = depthc("compile", model_folder, "--policy", fast, "--point", last, "-o", boldest)
    assert "Promise" not in out
    assert json.loads(depthc("run", boldest, "a good film")[1])["path"] == []

    looser = ["--curve", fast, "--data", data, "--max-drop", 0.1, "--metric", "f1"]
    _, out, _ = depthc("compile", model_folder, *looser, "-o", other)
    assert "Fitted earlier" in out
    assert findings(other)["holdout"]["metric"] == "f1"
    assert findings(other)["holdout"]["rows"] == findings(fast)["holdout"]["rows"]


def test_a_regression_is_trained_run_and_benched(depthc, tmp_path):
    source, fast = tmp_path / "model", tmp_path / "fast"
    sentiment.regressor().save_pretrained(source)
    sentiment.tokenizer().save_pretrained(source)
    rows = [{**row, "label": 1.5 + 2 * row["label"]} for row in sentiment.rows(200, seed=1)]
    data = write_rows(tmp_path / "data.jsonl", rows)
    assert depthc("train", source, "--data", data, "--method", "truncate", "-o", fast)[0] == 0

    answers = [json.loads(line) for line in depthc("run", fast, "--data", data)[1].splitlines()]
    pearson = np.corrcoef([a["score"] for a in answers], [row["label"] for row in rows])[0, 1]
    quality = json.loads(depthc("bench", fast, "--data", data, "--json", "--rounds", 1)[1])
    assert quality["quality"]["compiled"]["metric"] == "pearson"
    assert quality["quality"]["compiled"]["score"] == pytest.approx(pearson, abs=1e-4)
