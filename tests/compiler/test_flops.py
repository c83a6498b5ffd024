import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from depthc import Exit, Loop, Policy, Route, Skip
from depthc.compiler.flops import plan_of
from depthc.passes.pipeline import apply_policy
from depthc.runtime.plan import follow
from tests import models
from tests.models import CLASSES, WIDTH, Hash


@pytest.mark.parametrize("name", ["bert", "albert", "modernbert", "vit", "own"])
def test_the_count_equals_what_torch_sees_executed(name):
    rules = Skip(0, Hash()), Loop(1, Hash(), 3), Exit(1, Hash(CLASSES), 0.5), Route(2, Hash(3))
    program = apply_policy(models.program(name), Policy(*rules))
    feed = models.feed(name, range(2, 14))
    inputs = {key: torch.tensor(array) for key, array in feed.items()}
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        route = torch.stack(program(inputs).route, dim=1).numpy()
    _, flops = follow(plan_of(program, packed=False), route, *program.signature.lengths(feed))
    assert sum(flops) == counter.get_total_flops()
    assert len(set(flops)) > 1


def test_packed_products_cost_by_real_tokens_and_attention_by_padded_length():
    block = plan_of(models.program("bert"), packed=True)[1]
    products = 2 * (4 * WIDTH * WIDTH + 2 * WIDTH * 48)
    assert block.cost.at(tokens=3, positions=10) == 3 * products + 4 * WIDTH * 10 * 10
