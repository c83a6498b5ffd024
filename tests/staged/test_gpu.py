import threading

import pytest
import torch

import depthc
from depthc.backends.staged.torch import staged_on_torch
from depthc.errors import BackendError
from depthc.runtime.staged.building import import_tensorrt
from depthc.runtime.staged.dispatcher import LOWERINGS, Dispatcher
from depthc.runtime.staged.tensorrt import TensorRtStages
from tests import decoders, models
from tests.staged.programs import POLICIES, SHAPES, assert_agrees, program, written
from tests.staged.test_dispatcher import CASES

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("case", list(dict.fromkeys(case[:2] for case in CASES)), ids="-".join)
def test_cuda_graphs_agree_with_the_interpreter(case, precision):
    engine = staged_on_torch(program(*case), precision, SHAPES, "cuda")
    assert_agrees(engine, *case, precision)
    assert any(graph.queued_at >= 0 for graph in engine.stages.replayer._graphs.values())


def test_tensors_come_back_on_their_device_to_any_thread():
    model, policy = models.model("bert"), POLICIES["every op"]
    fast = depthc.compile(model, policy, target="torch", device="cuda")
    plain, results = depthc.compile(model, policy, target="torch"), {}

    def call(seed):
        inputs = models.inputs("bert", (9, 4, 7, 2), seed)
        results[seed] = (
            fast(**{k: v.cuda() for k, v in inputs.items()}).logits,
            plain(**inputs).logits,
        )

    threads = [threading.Thread(target=call, args=(seed,)) for seed in range(8)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert len(results) == 8 and next(model.parameters()).is_cpu
    for found, expected in results.values():
        torch.testing.assert_close(found, expected.cuda(), atol=1e-3, rtol=0)


def test_generation_gives_the_originals_tokens():
    model, inputs = decoders.model("mistral"), decoders.prompts([9, 4])
    options = {"max_new_tokens": 90, "min_new_tokens": 90}
    found = depthc.compile(model, None, target="torch", device="cuda").generate(**inputs, **options)
    assert torch.equal(found, model.generate(**inputs, **options))


@pytest.mark.parametrize("case", CASES[::3], ids="-".join)
def test_the_real_driver_moves_the_right_bytes(case, fake_tensorrt):
    fake_tensorrt("10.7.0")
    folder, schedule = written(*case)
    engine = Dispatcher(TensorRtStages(folder, schedule), schedule, program(*case[:2]).signature)
    assert torch.cuda.get_device_name() in engine.stages.name
    assert_agrees(engine, *case[:2], case[3])


@pytest.mark.parametrize("lowering", LOWERINGS)
@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_tensorrt_agrees_with_the_interpreter(case, lowering):
    try:
        import_tensorrt()
    except BackendError as error:
        pytest.skip(str(error))
    folder, schedule = written(*case)
    signature = program(*case[:2]).signature
    assert_agrees(
        Dispatcher(TensorRtStages(folder, schedule), schedule, signature, lowering),
        *case[:2],
        case[3],
    )
