import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_guides_examples_run(tmp_path, monkeypatch, capsys):
    page = (ROOT / "docs" / "extending.md").read_text(encoding="utf-8")
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples), {"__name__": "__main__"})
    printed = capsys.readouterr().out
    assert "loop block 1 while MeanGate > 0, at most 3 turns" in printed
    assert "average blocks 2-3 side by side" in printed


def test_every_link_leads_to_a_page_and_a_heading():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
            headings = re.findall(
                r"^#+ (.*)", (page.parent / (file or page.name)).read_text("utf-8"), re.M
            )
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings
            ], (page, anchor)
