import sys

import pytest

from depthc.cli.main import main


@pytest.fixture
def depthc(monkeypatch, capsys):
    """Runs a command; gives its exit status, its output and its errors."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["depthc", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run
