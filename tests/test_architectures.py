from pathlib import Path

import pytest

from tests import architectures

TABLE = (Path(__file__).parents[1] / "docs" / "architectures.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", architectures.ARCHITECTURES)
def test_the_documented_row_is_what_happens(name):
    assert architectures.row(name) in TABLE.splitlines()
