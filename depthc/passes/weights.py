"""Puts trained weights in place of the model's own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from depthc.compiler.program import Program
from depthc.compiler.weights import map_weights, named_weights
from depthc.errors import PolicyError


@dataclass(frozen=True)
class ReplaceWeights:
    """Applies to a freshly captured Program."""

    tensors: Mapping[str, Tensor]

    def __call__(self, program: Program) -> Program:
        own = named_weights(program)
        for name, tensor in self.tensors.items():
            if name not in own or own[name].shape != tensor.shape:
                found = f"gives it the shape {list(own[name].shape)}" if name in own else "has none"
                raise PolicyError(
                    f"The policy has a weight {name!r} of shape {list(tensor.shape)}, and the "
                    f"model {found}. Use the model that the policy was trained from."
                )
        return map_weights(program, self._replacement)

    def _replacement(self, name: str, weight: Tensor) -> Tensor:
        if name not in self.tensors:
            return weight
        return nn.Parameter(self.tensors[name].detach().to("cpu", torch.float32), False)
