import pytest
import torch

from depthc import Exit, Loop, Merge, Policy, SemanticGate, Skip
from depthc.compiler.modules import stream_reader
from depthc.passes.pipeline import place_rules
from depthc.training.lessons import Batch
from depthc.training.relaxed import run_relaxed, straight_through
from tests import models
from tests.models import Hash


@pytest.mark.parametrize("name", ["bert", "own"])
@pytest.mark.parametrize("seed", range(3))
@torch.no_grad()
def test_training_runs_the_program_that_is_shipped(name, seed):
    policy = Policy(
        Skip(0, Hash(seed=seed), "attention"),
        Loop(1, Hash(seed=seed + 1), cap=3),
        Skip("2-3", Hash(seed=seed + 2)),
    )
    program = place_rules(models.program(name), policy)
    inputs = models.inputs(name, range(2, 22), seed)
    run, state = run_relaxed(program, inputs, Batch([]), straight_through), program(inputs)
    torch.testing.assert_close(run.answers[-1], state.answers, rtol=1e-4, atol=1e-4)
    assert [turns.tolist() for turns in run.turns.values()] == [c.tolist() for c in state.route]


def test_a_batchs_depth_stops_after_that_many_blocks_and_their_exits():
    exits = [Exit(after, models.gate(models.CLASSES), 0) for after in (-1, 0, 1)]
    program, inputs = place_rules(models.program("bert"), Policy(*exits)), models.inputs("bert")
    runs = [run_relaxed(program, inputs, Batch([], d), straight_through) for d in (0, 1, 3, None)]
    assert [len(run.answers) for run in runs] == [1, 2, 3, 4]


@torch.no_grad()
def test_a_batch_without_merging_runs_the_dense_model():
    dense, inputs = models.program("vit"), models.inputs("vit")
    program = place_rules(dense, Policy(Merge("1-3", 0.2)))
    whole, merged = (
        run_relaxed(program, inputs, Batch([], merges=merges), straight_through).answers[-1][0]
        for merges in (False, True)
    )
    torch.testing.assert_close(whole, dense(inputs).answers[0], rtol=1e-4, atol=1e-4)
    assert not torch.allclose(whole, merged, atol=1e-4)


def test_straight_through_is_hard_forward_and_the_sigmoid_backward():
    scores = torch.tensor([-1.0, 2.0], requires_grad=True)
    opening = straight_through(scores)
    opening.sum().backward()
    assert opening.tolist() == [0, 1]
    torch.testing.assert_close(scores.grad, (scores.sigmoid() * (-scores).sigmoid()).detach())


@pytest.mark.parametrize("pooling", ["mean", "cls", "random"])
def test_the_semantic_gate_starts_at_09_and_ignores_padding(pooling):
    gate = SemanticGate(models.WIDTH, pooling=pooling)
    hidden, mask = torch.randn(4, 9, models.WIDTH), torch.ones(4, 9, dtype=torch.bool)
    torch.testing.assert_close(gate(hidden, mask).sigmoid(), torch.full((4, 1), 0.9))
    torch.nn.init.normal_(gate.project.weight)
    assert gate(hidden, mask).std() > 0
    stream_reader(models.program("bert"), 0, gate, scores=True)  # Refuses one that reads padding.


def test_the_gates_of_bert_base_have_the_published_size():
    assert round(12 * sum(p.numel() for p in SemanticGate(768).parameters()) / 1e6, 2) == 0.59
