"""The interpreter against the original model's own blocks, one row at a time."""

import torch

from depthc import Exit, Loop, Margin, Policy, Route, Skip
from depthc.passes.pipeline import apply_policy
from tests import models
from tests.models import CLASSES, Hash

SKIP, LOOP, ROUTER, HEAD = Hash(seed=1), Hash(seed=2), Hash(3, seed=3), Hash(CLASSES, seed=4)
POLICY = Policy(Skip(0, SKIP), Loop(1, LOOP, cap=3), Exit(1, HEAD, 0.5), Route("2-3", ROUTER))


def by_hand(model, tokens):
    """The policy as plain Python, for one row with no padding."""
    real = torch.ones_like(tokens, dtype=torch.bool)
    x = model.embed(tokens)
    runs = bool(SKIP(x, real) > 0)
    x = model.blocks[0](x, ~real) if runs else x
    for loops in (1, 2, 3):  # noqa: B007
        x = model.blocks[1](x, ~real)
        if LOOP(x, real) <= 0:
            break
    if Margin()(HEAD(x, real)) > 0.5:
        return HEAD(x, real), [runs, loops, 1, 0]
    turns = int(ROUTER(x, real).argmax())
    for _ in range(turns):
        x = model.blocks[3](model.blocks[2](x, ~real), ~real)
    return model.out(x.mean(1)), [runs, loops, 0, turns]


@torch.no_grad()
def test_each_row_of_a_padded_batch_takes_its_own_route():
    lengths = [1 + index % 11 for index in range(40)]
    inputs = models.inputs("own", lengths, seed=3)
    state = apply_policy(models.program("own"), POLICY)(inputs)
    route = torch.stack(state.route, dim=1)
    for row, length in enumerate(lengths):
        logits, counts = by_hand(models.model("own"), inputs["tokens"][row : row + 1, :length])
        assert route[row].tolist() == counts
        torch.testing.assert_close(state.answers[0][row], logits[0], rtol=1e-3, atol=1e-3)
    taken = [set(column.tolist()) for column in route.T]
    assert taken == [{0, 1}, {1, 2, 3}, {0, 1}, {0, 1, 2}]


def test_gradients_reach_the_blocks_and_heads_that_ran():
    program = apply_policy(models.program("own"), POLICY)
    logits = program(models.inputs("own", range(1, 20))).answers[0]
    weights = [*program.body[0].span.parameters(), *program.body[2].head.parameters()]
    assert all(grad.abs().sum() > 0 for grad in torch.autograd.grad(logits.sum(), weights))
