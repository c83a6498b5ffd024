"""The torch backend: the interpreter, behind the interface that the runtime expects."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch

from depthc.compiler.decoder import CACHE
from depthc.compiler.program import Program
from depthc.compiler.tokens import ByToken, Cache
from depthc.runtime.signature import ROUTE_OUTPUT, WATCH_OUTPUT


class TorchEngine:
    def __init__(self, program: Program, cache: Cache | None = None) -> None:
        self.program = program
        self.cache = cache

    def with_cache(self, rows: int, capacity: int) -> TorchEngine:
        return TorchEngine(self.program, Cache(capacity))

    @torch.inference_mode()
    def run(self, feed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        state = self.program({**self.program.tensors(feed), CACHE: self.cache})
        outputs = dict(zip(self.program.signature.outputs, state.answers, strict=True))
        if state.route:
            route = torch.stack(state.route, dim=1)
            by_token = isinstance(state, ByToken)
            outputs[ROUTE_OUTPUT] = state.layout.spread(route) if by_token else route
        outputs |= {WATCH_OUTPUT.format(i): seen for i, seen in enumerate(state.watched)}
        wide = {n: t.float() if t.dtype == torch.bfloat16 else t for n, t in outputs.items()}
        return {name: tensor.cpu().numpy() for name, tensor in wide.items()}
