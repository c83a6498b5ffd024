import re
from pathlib import Path


def test_the_policy_guides_example_runs(tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[1] / "docs" / "policies.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec(example, {"__name__": "example"})
    assert "loop block 1 while MeanGate > 0, at most 3 turns" in capsys.readouterr().out
