import subprocess
import sys
import time

import pytest
import torch

import depthc
from depthc import Checkpoints, Policy
from depthc.errors import TrainingError
from depthc.policies.rules import Weights, modules_of
from depthc.training import loop
from depthc.training.learner import Learner
from tests import sentiment

ROWS = sentiment.rows(200, seed=1)
SHORT = {"epochs": 3, "batch_size": 15, "gate_learning_rate": 3e-3}


def train(**settings):
    options = {"processor": sentiment.tokenizer(), "target": "torch"}
    return depthc.train(sentiment.model(), ROWS, **options | SHORT | settings)


def learned(folder):
    rules = Policy.load(folder).rules
    weights = [rule.tensors for rule in rules if isinstance(rule, Weights)]
    return weights + [module.state_dict() for rule in rules for module in modules_of(rule)]


def command(model_folder, tmp_path, name, *more):
    data = sentiment.write_rows(tmp_path / "data.jsonl", ROWS)
    flags = [f"--{key.replace('_', '-')}={item}" for key, item in SHORT.items()]
    return [
        "-m",
        "depthc",
        "train",
        model_folder,
        "--data",
        data,
        "-o",
        tmp_path / name,
        *flags,
        *more,
    ]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    fast = train(checkpoints=Checkpoints(tmp_path_factory.mktemp("checkpoints")))
    return learned(fast.folder)


def test_the_seed_decides_the_result_and_leaves_the_callers_generator_alone(alone, tmp_path):
    state = torch.get_rng_state()
    again, other = train(), train(seed=1)
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(learned(again.folder), alone, rtol=0, atol=0)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(learned(other.folder), alone)
    assert not list(tmp_path.glob("cache/**/*.safetensors"))


@pytest.mark.slow
def test_two_processes_give_what_one_does(alone, model_folder, tmp_path):
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu"]
    launch += ["--num_processes=2", "--main_process_port=0"]
    done = subprocess.run(
        launch + command(model_folder, tmp_path, "two"), capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Saved to") == 1
    assert depthc.load(tmp_path / "two").report["training"]["run"]["processes"] == 2
    torch.testing.assert_close(learned(tmp_path / "two"), alone, rtol=0, atol=2e-4)


def test_a_killed_run_resumes_to_the_same_result(alone, model_folder, tmp_path):
    arguments = [
        sys.executable,
        *command(model_folder, tmp_path, "fast", "--checkpoint-seconds=0.3"),
    ]
    with subprocess.Popen(arguments, stderr=subprocess.DEVNULL) as first:
        while first.poll() is None and not list(tmp_path.glob("fast.checkpoints/*.safetensors")):
            time.sleep(0.02)
        first.kill()
    assert not (tmp_path / "fast").exists()
    subprocess.run(arguments, check=True, capture_output=True, timeout=400)
    assert depthc.load(tmp_path / "fast").report["training"]["run"]["resumed_at"] > 0
    torch.testing.assert_close(learned(tmp_path / "fast"), alone, rtol=0, atol=2e-4)
    assert not (tmp_path / "fast.checkpoints").exists()


def test_a_nan_loss_stops_with_the_last_good_checkpoint(alone, tmp_path, monkeypatch):
    forward = Learner.forward
    with monkeypatch.context() as patch:
        poisoned = lambda self, b, step: forward(self, b, step) * (torch.nan if step == 20 else 1)  # noqa: E731
        patch.setattr(Learner, "forward", poisoned)
        with pytest.raises(TrainingError, match=r"NaN or infinite at step 21.*last good") as error:
            train(checkpoints=Checkpoints(tmp_path, seconds=0))
    (kept,) = tmp_path.glob("*.safetensors")
    assert str(kept) in str(error.value)

    resumed = train(checkpoints=Checkpoints(resume=kept))
    assert resumed.report["training"]["run"]["resumed_at"] == 19
    torch.testing.assert_close(learned(resumed.folder), alone, rtol=0, atol=0)
    with pytest.raises(TrainingError, match="another model, method or backbone"):
        train(method="half-gates", checkpoints=Checkpoints(resume=kept))
    kept.write_bytes(b"not a checkpoint")
    with pytest.raises(TrainingError, match="damaged"):
        train(checkpoints=Checkpoints(tmp_path))


def test_a_learning_rate_that_diverges_is_named():
    with pytest.raises(TrainingError, match=r"NaN or infinite.*Lower the learning rates"):
        train(learning_rate=1e30)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"penalty": 0, "gate_learning_rate": 1e-5}, "collapsed to all"),
        ({"penalty": 100, "gate_learning_rate": 0.05}, "collapsed to nothing: by step"),
    ],
)
def test_collapsed_gates_are_named_and_a_checkpoint_is_kept(settings, message, tmp_path):
    with pytest.raises(TrainingError, match=f"{message}.*last good checkpoint"):
        train(**settings, checkpoints=Checkpoints(tmp_path, seconds=0))
    assert len(list(tmp_path.glob("*.safetensors"))) == 1


def test_bf16_is_used_only_where_the_hardware_has_it(monkeypatch):
    cpu = torch.device("cpu")
    for has_it in (True, False):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda h=has_it: {"avx512_bf16": h})
        assert loop.bf16_is_faster(cpu, 768) == has_it


def test_training_in_bf16_gives_fp32_weights(monkeypatch):
    monkeypatch.setattr(loop, "bf16_is_faster", lambda device, width: True)
    fast = train(method="truncate", epochs=0.5, learning_rate=1e-3)
    assert fast.report["training"]["run"]["precision"] == "bf16"
    assert {tensor.dtype for tensor in learned(fast.folder)[0].values()} == {torch.float32}
    assert fast.report["training"]["holdout"]["score"] > 0.6


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_training_uses_the_gpu_and_leaves_the_model_on_the_cpu():
    torch.cuda.reset_peak_memory_stats()
    assert train().report["training"]["flops_share"] < 0.9
    assert torch.cuda.max_memory_allocated() > 0
    assert all(parameter.is_cpu for parameter in sentiment.model().parameters())
