"""The runner against a stand-in, and its graphs and calls against the real bindings."""

import ast
import inspect

import numpy as np
import pytest
import torch

import depthc
from depthc.backends.target import Target
from depthc.errors import BackendError
from depthc.runtime.staged import building, tensorrt
from depthc.runtime.staged.dispatcher import Dispatcher
from tests import models
from tests.staged.programs import assert_agrees, program, written

JETSON = "jetson-xavier-nx"


@pytest.fixture(scope="module")
def trt():
    return pytest.importorskip("tensorrt_rtx_bindings", reason="TensorRT-RTX is for x86-64 only")


@pytest.mark.parametrize(
    "case",
    [
        ("bert", "every op", "tensorrt", "int8"),
        ("bert", "cheap gates", JETSON, "int8"),
        ("vit", "every op", JETSON, "fp32"),
        ("llama", "by token", "tensorrt", "fp16"),
        ("llama", "tokens", "tensorrt", "int8"),
        ("bert", "tokens", "tensorrt", "fp16"),
        ("vit", "merged", "tensorrt", "fp16"),
    ],
    ids="-".join,
)
def test_every_stage_and_the_single_graph_build_for_the_a100(trt, case):
    folder, schedule = written(*case)
    logger = trt.Logger(trt.Logger.ERROR)
    for stage in schedule.stages:
        assert building.build_engine(
            trt, logger, folder, schedule, stage, trt.ComputeCapability.SM80
        )


def test_the_real_bindings_have_every_name_that_the_runner_uses(trt):
    owners = {"trt": trt, "builder": trt.Builder, "config": trt.IBuilderConfig, "layer": trt.ILayer}
    owners |= {"context": trt.IExecutionContext, "engine": trt.ICudaEngine, "runtime": trt.Runtime}
    owners |= {"parser": trt.OnnxParser, "network": trt.INetworkDefinition}
    owners |= {"profile": trt.IOptimizationProfile, "LayerType": trt.LayerType}
    used = {
        (getattr(node.value, "id", None) or getattr(node.value, "attr", None), node.attr)
        for module in (building, tensorrt)
        for node in ast.walk(ast.parse(inspect.getsource(module)))
        if isinstance(node, ast.Attribute)
    }
    missing = {name for owner, name in used if owner in owners and not hasattr(owners[owner], name)}
    assert ("context", "execute_async_v3") in used
    assert missing <= {  # For version 8 alone.
        *("create_execution_context_without_device_memory", "device_memory_size"),
        *("precision", "set_output_type"),
    }


@pytest.mark.parametrize(
    ("version", "case", "lowering", "flags"),
    [
        (
            "8.5.2.2",
            ("bert", "every op", JETSON, "fp16"),
            "staged",
            {1, "FP16", "OBEY_PRECISION_CONSTRAINTS"},
        ),
        ("10.7.0", ("llama", "by token", "tensorrt", "fp16"), "single", {2}),
    ],
)
def test_the_runner_moves_the_right_bytes(
    version, case, lowering, flags, fake_driver, fake_tensorrt
):
    log, (folder, schedule) = fake_tensorrt(version), written(*case)
    stages = tensorrt.TensorRtStages(folder, schedule)
    assert_agrees(
        Dispatcher(stages, schedule, program(*case[:2]).signature, lowering), *case[:2], case[3]
    )
    assert {entry for entry in log if not str(entry).endswith(".onnx")} == flags
    assert len(fake_driver.live) < 60


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    folder = tmp_path_factory.mktemp("staged")
    depthc.compile(models.model("bert"), None, target="tensorrt").save(folder)
    return folder


def test_engines_are_kept_and_rebuilt_when_stale_or_damaged(
    artifact, fake_driver, fake_tensorrt, tmp_path, capsys
):
    feed = models.feed("bert", (3, 5))
    expected = depthc.load(artifact, engine="onnxruntime")(**feed).logits

    def builds(version):
        log = fake_tensorrt(version)
        np.testing.assert_allclose(depthc.load(artifact)(**feed).logits, expected, atol=1e-5)
        return sum(str(entry).endswith(".onnx") for entry in log)

    assert (builds("10.7.0"), builds("10.7.0")) == (2, 0)
    kept = next((tmp_path / "cache" / "depthc" / "engines").iterdir())
    kept.write_bytes(kept.read_bytes()[:-3])
    assert (builds("10.7.0"), builds("10.8.0")) == (1, 2)
    assert "damaged or stale" in capsys.readouterr().err


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_nothing_falls_back_to_the_cpu_unannounced(artifact, gated, capsys):
    Target("tensorrt").admit(models.program("bert"))
    assert "on the CPU" in capsys.readouterr().err
    with pytest.raises(BackendError, match=r"no NVIDIA driver.*engine='onnxruntime'"):
        depthc.load(artifact)
    with pytest.raises(BackendError, match="cannot take the engine 'tensorrt'"):
        depthc.load(gated.folder, engine="tensorrt")
    with pytest.raises(BackendError, match="finds no GPU"):
        depthc.compile(models.model("bert"), None, target="torch", device="cuda")
