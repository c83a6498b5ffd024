"""One pass of the dense model over the fitting rows, keeping what gates and heads learn from."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from depthc.compiler.piece import MASK
from depthc.compiler.program import Program
from depthc.fitting.products import fast_products, fitting_device
from depthc.progress import track
from depthc.runtime.rows import Encoder, Row

# Half the memory of fp32, and unlike fp16 it holds the huge activations that some models have.
STORED_AS = torch.bfloat16


@dataclass(frozen=True)
class Seen:
    """A batch of rows of similar length."""

    streams: list[Tensor]  # For each block, the stream as it enters.
    mask: Tensor
    logits: Tensor  # The original's.

    def entering(self, block: int) -> tuple[Tensor, Tensor]:
        """The stream and the mask, ready for a head or a gate."""
        device = fitting_device()
        return self.streams[block].to(device, torch.float32), self.mask.to(device)


@dataclass(frozen=True)
class Observations:
    batches: list[Seen]
    rows: list[Row]  # In the order of the batches.

    @property
    def logits(self) -> Tensor:
        return torch.cat([batch.logits for batch in self.batches])

    @torch.no_grad()
    def apply(self, read: Callable[[Tensor, Tensor], Tensor], block: int) -> Tensor:
        """`read(hidden, mask)` for every row, on the stream that enters a block."""
        return torch.cat([read(*batch.entering(block)) for batch in self.batches]).cpu()


@contextlib.contextmanager
def on_fitting_device(program: Program) -> Iterator[Program]:
    """Programs share their pieces, and lowering needs those on the CPU, so move them back."""
    try:
        yield program.to(fitting_device())
    finally:
        program.to("cpu")


@torch.no_grad()
def observe(
    dense: Program, encoder: Encoder, rows: Sequence[Row], description: str
) -> Observations:
    batches = [[rows[index] for index in batch] for batch in encoder.batches(rows)]
    seen = []
    with on_fitting_device(dense), fast_products(dense.width_at(0)):
        # Longest first, so that later batches fit in the memory that it frees.
        for batch in track(batches[::-1], description):
            feed = encoder.feed(batch)
            state = dense.embed(dense.tensors(feed))
            streams = []
            for block in dense.body:
                streams.append(state.hidden.to("cpu", STORED_AS))
                state = block(state)
            seen.append(Seen(streams, state.read(MASK).cpu(), dense.head(state).answers[0].cpu()))
    # Shortest first again: observing these rows a second time must keep their order.
    return Observations(seen[::-1], [row for batch in batches for row in batch])
