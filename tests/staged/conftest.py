import ctypes

import pytest

from depthc.runtime.staged import cuda
from tests.staged import fakes


@pytest.fixture
def fake_tensorrt(monkeypatch, tmp_path):
    """Installs a TensorRT of some version, and gives its log."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def install(version):
        log, gpus = [], []

        def gpu():
            gpus.append(cuda.Gpu())
            return gpus[-1]

        fake = fakes.tensorrt(version, lambda: gpus[-1], log)
        monkeypatch.setattr("depthc.runtime.staged.tensorrt.Gpu", gpu)
        monkeypatch.setattr("depthc.runtime.staged.tensorrt.import_tensorrt", lambda: fake)
        return log

    return install


@pytest.fixture
def fake_driver(monkeypatch):
    driver, real = fakes.Driver(), ctypes.CDLL
    monkeypatch.setattr(
        ctypes, "CDLL", lambda name, *a, **k: driver if "cuda" in str(name) else real(name, *a, **k)
    )
    return driver
