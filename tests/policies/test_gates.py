import pytest
import torch

from depthc import PooledLinear, TokenHead


@pytest.mark.parametrize("module", [PooledLinear(8, 3), TokenHead(8, 3)], ids=["pooled", "token"])
@pytest.mark.parametrize("start", [0, 2, 4], ids=["right", "both", "left"])
def test_built_in_modules_ignore_padding_on_either_side(module, start):
    hidden = torch.randn(1, 9, 8, generator=torch.Generator().manual_seed(0))
    mask = torch.zeros(1, 9, dtype=torch.bool)
    mask[:, start : start + 5] = True
    alone = module(hidden[mask][None], mask[mask][None])
    torch.testing.assert_close(module(hidden, mask), alone)
