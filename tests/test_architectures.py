from pathlib import Path

import pytest

from tests import architectures

TABLE = (Path(__file__).parents[1] / "docs" / "architectures.md").read_text(encoding="utf-8")
QUICK = ("roberta", "gpt2", "resnet")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow)
        for name in architectures.ARCHITECTURES
    ],
)
def test_the_documented_row_is_what_happens(name):
    assert architectures.row(name) in TABLE.splitlines()
