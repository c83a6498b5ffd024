"""The torch backend: the interpreter, behind the interface that the runtime expects."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch

from depthc.compiler.program import Program
from depthc.runtime.signature import ROUTE_OUTPUT, WATCH_OUTPUT


class TorchEngine:
    def __init__(self, program: Program) -> None:
        self.program = program

    @torch.inference_mode()
    def run(self, feed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        device = self.program.embed.piece.device
        state = self.program({name: torch.tensor(a, device=device) for name, a in feed.items()})
        outputs = dict(zip(self.program.signature.outputs, state.answers, strict=True))
        if state.route:
            outputs[ROUTE_OUTPUT] = torch.stack(state.route, dim=1)
        outputs |= {WATCH_OUTPUT.format(i): seen for i, seen in enumerate(state.watched)}
        return {name: tensor.cpu().numpy() for name, tensor in outputs.items()}
