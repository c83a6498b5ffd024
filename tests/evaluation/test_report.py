import re

import depthc
from tests import sentiment


def test_the_report_has_what_a_reviewer_needs_and_keeps_text_as_text(monkeypatch, tmp_path):
    monkeypatch.setattr("depthc.fitting.judge.MIN_SPEEDUP", 0)
    monkeypatch.setattr("depthc.fitting.proposal._timed", lambda *_: {})
    rows = [f"<script> {text}" for text in sentiment.texts(200, 1)]
    budget = depthc.Budget(
        sentiment.write_rows(tmp_path / "rows.jsonl", rows), min_agreement=0.7, confidence=0.5
    )
    fast = depthc.compile(
        sentiment.model(), budget, processor=sentiment.tokenizer(), precision="int8"
    )
    found, page = fast.report["budget"], (fast.folder / "report.html").read_text()

    assert "The promise held" in page
    assert [timing["batch_size"] for timing in found["latency"]] == [1, 8]
    assert {"compiled", "dense", "padded", "fp32"} <= set(found["latency"][0])
    assert {0, found["point"]} < {point["point"] for point in found["curve"] if "mean_ms" in point}
    changes, holdout = found["changes"], found["holdout"]
    assert changes["count"] == round((1 - holdout["agreement"]) * holdout["rows"]) > 0
    assert all(row["original"] != row["compiled"] for row in changes["rows"])
    assert sum(group["rows"] for group in found["usage"]["groups"]) == holdout["rows"]
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert str(tmp_path) not in page
    assert set(re.findall(r'(?:src|href)="(\w+)', page)) == {"data"}
