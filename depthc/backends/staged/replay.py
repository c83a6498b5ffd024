"""Captures a stage as a CUDA graph, and replays it for inputs of the same shapes.

A graph holds addresses. So a result goes to a buffer that is kept under its name, and an array from
the host comes through pinned memory that the graph reads itself. A replay is then one call.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from depthc.runtime.staged.schedule import OUTPUT, SCORES

Compute = Callable[[int, Mapping[str, Tensor]], Mapping[str, Tensor]]

_MOST_GRAPHS = 4096
_FOR_THE_HOST = (SCORES, OUTPUT.format(""))


@dataclass
class _Graph:
    replay: Callable[[], None]
    from_host: list[tuple[str, np.ndarray]]
    outputs: Mapping[str, Tensor]
    queued_at: int = -1  # The number of waits before its last replay.


class Replayer:
    """On a CPU it keeps the same buffers, and computes a stage anew each time."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.on_gpu = device, device.type == "cuda"
        self._graphs: OrderedDict[Hashable, _Graph] = OrderedDict()
        self._buffers: dict[Hashable, Tensor] = {}
        self._waits = 0
        if self.on_gpu:
            self._pool, self._side = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def run(self, number: int, inputs: Mapping[str, Any], compute: Compute) -> Mapping[str, Tensor]:
        places = [None if isinstance(x, np.ndarray) else x.data_ptr() for x in inputs.values()]
        key = number, *places, *[x.shape for x in inputs.values()]
        graph = self._graphs.get(key)
        if graph is None:
            graph = self._graphs[key] = self._first_run(number, inputs, compute)
            if len(self._graphs) > _MOST_GRAPHS:
                self._wait()
                self._graphs.popitem(last=False)
            return graph.outputs
        if graph.queued_at == self._waits:  # It may not have read its pinned memory yet.
            self._wait()
        for name, pinned in graph.from_host:
            pinned[...] = inputs[name]
        if self.on_gpu:
            graph.replay()
        else:
            self._stage(number, inputs, graph.from_host, compute)()
        graph.queued_at = self._waits
        return graph.outputs

    def fetch(self, tensor: Tensor) -> np.ndarray:
        self._wait()
        return tensor.numpy().copy()

    def _first_run(self, number: int, inputs: Mapping[str, Any], compute: Compute) -> _Graph:
        """It runs plainly, which also warms up its libraries. Capturing then runs nothing."""
        arrays = {name: x for name, x in inputs.items() if isinstance(x, np.ndarray)}
        pinned = {name: torch.from_numpy(array.copy()) for name, array in arrays.items()}
        from_host = [(n, (t.pin_memory() if self.on_gpu else t).numpy()) for n, t in pinned.items()]
        stage = self._stage(number, inputs, from_host, compute)
        if not self.on_gpu:
            return _Graph(lambda: None, from_host, stage())
        self._wait()
        with torch.cuda.stream(self._side):
            outputs, graph = stage(), torch.cuda.CUDAGraph()
            self._side.synchronize()
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                stage()
            finally:
                graph.capture_end()
        return _Graph(graph.replay, from_host, outputs)

    def _stage(
        self, number: int, inputs: Mapping[str, Any], from_host: Any, compute: Compute
    ) -> Callable[[], Mapping[str, Tensor]]:
        tensors = {**inputs, **{name: torch.from_numpy(array) for name, array in from_host}}

        @torch.inference_mode(False)
        def stage() -> Mapping[str, Tensor]:
            return {name: self._kept(name, x) for name, x in compute(number, tensors).items()}

        return stage

    def _kept(self, name: str, result: Tensor) -> Tensor:
        """Sizes share a buffer up to a power of two, so all of them take four times the largest."""
        size = 1 << max(0, result.numel() - 1).bit_length()
        key, to_host = (name, result.dtype, size), name.startswith(_FOR_THE_HOST)
        if key not in self._buffers:
            place: Any = {"pin_memory": self.on_gpu} if to_host else {"device": self.device}
            self._buffers[key] = torch.empty(size, dtype=result.dtype, **place)
        kept = self._buffers[key][: result.numel()].view(result.shape)
        is_in_place = kept.data_ptr() == result.data_ptr() and result.is_contiguous()
        return kept if is_in_place else kept.copy_(result, non_blocking=True)

    def _wait(self) -> None:
        self._waits += 1
        if self.on_gpu:
            torch.cuda.current_stream(self.device).synchronize()
