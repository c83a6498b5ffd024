import gc
import sys

import pytest

import depthc
from depthc.cli.main import main
from depthc.sources import SourceModel
from tests import models, sentiment

pytest_plugins = ["tests.writing"]

# Tracing makes many objects, and collecting often takes a tenth of the time.
gc.freeze()
gc.set_threshold(100_000)


@pytest.fixture(scope="session", autouse=True)
def short_fits():
    """The tests' data is easy, so heads need less of it. The sentiment model is traced once."""
    capture, known = SourceModel.capture, {}

    def contents(source):
        weights = source.module.state_dict().items()
        return tuple((name, w.dtype, w.float().numpy().tobytes()) for name, w in weights)

    def capture_once(source, example, stack):
        if example is not None or not sentiment.is_ours(source.module):
            return capture(source, example, stack)
        key = contents(source), stack, source.processor is None
        if key not in known or contents(known[key][0]) != key[0]:  # A test may have changed it.
            known[key] = source, capture(source, example, stack)
        return known[key][1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SourceModel, "capture", capture_once)
        patch.setattr("depthc.fitting.exits._LEAST_STEPS", 120)
        patch.setattr("depthc.fitting.row_exits.ENOUGH_TOKENS", 15_000)
        yield


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sentiment")
    sentiment.model().save_pretrained(folder)
    sentiment.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def gated():
    """A tiny BERT that runs block 1 only for rows of more than five tokens."""
    policy = depthc.Skip(1, models.LongerThan(5))
    return depthc.compile(models.model("bert"), policy, processor=sentiment.tokenizer())


@pytest.fixture(autouse=True)
def private_cache(monkeypatch, tmp_path):
    """Keeps checkpoints out of the user's cache."""
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache")


@pytest.fixture
def any_speed(monkeypatch):
    """Takes the clock out of Budget's choice: tests must not depend on timing."""
    monkeypatch.setattr("depthc.fitting.judge.MIN_SPEEDUP", 0)
    monkeypatch.setattr("depthc.fitting.workshop.Workshop.has_clock", False)


@pytest.fixture(name="depthc")
def command_line(monkeypatch, capsys):
    """Runs a command; gives its exit status, its output and its errors."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["depthc", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run
