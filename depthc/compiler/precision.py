"""Programs compute in float32 on the CPU, whatever the model's weights are stored as."""

from __future__ import annotations

import copy
import itertools

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

# Past this many weights a float32 copy takes gigabytes, so each is widened only as it is read.
MOST_COPIED_WEIGHTS = 1_000_000_000


class _Widen(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


def in_float32(model: nn.Module) -> nn.Module:
    """The model itself if it is ready, or else a copy."""
    tensors = list(itertools.chain(model.parameters(), model.buffers()))
    narrow = {t for t in tensors if t.is_floating_point() and t.dtype != torch.float32}
    if not narrow and all(tensor.is_cpu for tensor in tensors):
        return model
    large = sum(tensor.numel() for tensor in narrow) > MOST_COPIED_WEIGHTS

    def stand_in(tensor: Tensor) -> Tensor:
        widens = tensor in narrow and not (large and tensor.ndim > 1)
        data = tensor.detach().to("cpu", torch.float32 if widens else tensor.dtype)
        is_parameter = isinstance(tensor, nn.Parameter)
        return nn.Parameter(data, tensor.requires_grad) if is_parameter else data

    copied = copy.deepcopy(model, {id(tensor): stand_in(tensor) for tensor in tensors})
    for part in list(copied.modules()):
        own = [*part.named_parameters(recurse=False), *part.named_buffers(recurse=False)]
        for name, tensor in own:
            if tensor.is_floating_point() and tensor.dtype != torch.float32:
                parametrize.register_parametrization(part, name, _Widen(), unsafe=True)
    return copied
