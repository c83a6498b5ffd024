"""Programs with every op, and checks of an engine against the interpreter."""

import functools
import tempfile
from pathlib import Path

import numpy as np

from depthc import Chain, Exit, Loop, Merge, Policy, Route, Shapes, Skip
from depthc.backends.onnx.portable.stages import write_stages
from depthc.backends.target import Target
from depthc.backends.torch import TorchEngine
from depthc.passes.pipeline import apply_policy
from depthc.runtime.generation import Decoding, exactly
from tests import decoders, models
from tests.backends.test_agreement import EVERY_OP, HALVES_AND_HISTORY
from tests.models import Hash

POLICIES = {
    "every op": EVERY_OP,
    "halves": HALVES_AND_HISTORY,
    "cheap gates": Policy(
        Loop(0, models.gate(seed=4), 2),
        *(Skip(b, models.gate(seed=b)) for b in (1, 2)),
        Route(3, models.gate(3)),
    ),
    # Not Hash, whose waves would turn a rounding in one token into other routes for all after it.
    "by token": Policy(
        Skip(0, models.gate(seed=1), per_token=True),
        Loop(1, models.gate(seed=2), 2, per_token=True),
        Exit(1, None, 0.5, models.gate(seed=3)),
        Route(3, models.gate(3, seed=4), per_token=True),
    ),
    "tokens": Policy(Chain("0-1"), Skip(1, models.gate(), per_token=True)),
    "merged": Policy(Chain("0-1"), Skip(0, models.gate(), keep=0.5), Merge(1, 0.4)),
    "by prompt": Policy(
        Skip(0, Hash(seed=1)), Loop("1-2", Hash(seed=2), 2), Skip(3, Hash(), per_token=True)
    ),
}
SHAPES = Shapes(max_batch=24, max_length=40)

_folder = tempfile.TemporaryDirectory()


@functools.cache
def program(name, policy):
    captured = (decoders if name in decoders.CONFIGS else models).program(name)
    return apply_policy(Target("tensorrt", shapes=SHAPES).admit(captured), POLICIES[policy])


@functools.cache
def written(name, policy, target, precision):
    """The folder and the schedule."""
    folder = Path(tempfile.mkdtemp(dir=_folder.name))
    return folder, write_stages(program(name, policy), folder, target, precision, SHAPES)


def assert_agrees(engine, name, policy, precision="fp32"):
    """In a lower precision a few rows may take another route, and are then not compared."""
    exact, same, count = precision == "fp32", 0, 0
    for found, expected in _results(engine, name, program(name, policy)):
        alike = (found["depthc_route"] == expected["depthc_route"]).all(-1)
        (logits,) = expected.keys() - {"depthc_route"}
        error = np.abs(found[logits] - expected[logits])[alike].ravel()
        assert exact or not error.size or np.median(error) < {"fp16": 0.03, "int8": 0.3}[precision]
        assert not exact or error.max() < 3e-3
        same, count = same + alike.sum(), count + alike.size
    assert same >= count * {"fp32": 1, "fp16": 0.8, "int8": 0.4}[precision]


def _results(engine, name, program):
    interpreter = TorchEngine(program)
    if not program.origin.generates:
        many = [1 + index % 13 for index in range(45)]  # More than the engines take at once.
        for seed, lengths in enumerate([many, *([length] for length in range(1, 14)), many]):
            feed = models.feed(name, lengths, seed)
            yield engine.run(feed), interpreter.run(feed)
        return
    for lengths in ([9, 2, 6], [4], [1], [9, 2, 6]):
        prompts = [
            row[-n:].tolist()
            for row, n in zip(decoders.prompts(lengths)["input_ids"], lengths, strict=True)
        ]
        decoding = Decoding(
            both := _Both(engine, interpreter), prompts, exactly(8), program.routes_by_prompt
        )
        decoding.finish()
        yield from both.results


class _Both:
    """Decodes by the interpreter, and gives each of its calls to the engine too."""

    def __init__(self, *engines):
        self.engines, self.results = engines, []

    def with_cache(self, rows, capacity):
        self.engines = [engine.with_cache(rows, capacity) for engine in self.engines]
        return self

    def run(self, feed):
        found, expected = (engine.run(feed) for engine in self.engines)
        self.results.append([{k: v[:, -1] for k, v in o.items()} for o in (found, expected)])
        return expected
