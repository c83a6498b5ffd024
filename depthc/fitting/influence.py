"""How much blocks change the stream, as the pruning papers measure it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from depthc.compiler.piece import MASK
from depthc.evaluation.running import sample_rows
from depthc.fitting.observe import on_fitting_device
from depthc.fitting.subject import Subject
from depthc.passes.placing import check_one_stack
from depthc.runtime.rows import Row

_ROWS, _WINDOWS = 128, 8


@torch.no_grad()
def token_cosines(subject: Subject, rows: Sequence[Row], span: int = 1) -> np.ndarray:
    """[spans, tokens]: the cosine between a token entering block k and leaving k + span - 1."""
    check_one_stack(subject.captured, "Ranking blocks by their cosines")
    rows, found = sample_rows(rows, _WINDOWS if subject.captured.origin.generates else _ROWS), []
    with on_fitting_device(subject.plain) as program:
        for batch in subject.encoder.batches(rows):
            feed = subject.encoder.feed([rows[index] for index in batch])
            state = program.embed(program.tensors(feed))
            real = state.read(MASK)
            streams = [state.hidden[real]]
            for block in program.body:
                state = block(state)
                streams.append(state.hidden[real])
            stack = torch.stack(streams)
            found.append(functional.cosine_similarity(stack[:-span], stack[span:], dim=-1).cpu())
    return torch.cat(found, dim=1).numpy()


def least_influential_first(subject: Subject, rows: Sequence[Row]) -> list[int]:
    """A block's influence is 1 - cosine between what it reads and what it gives."""
    return np.argsort(1 - token_cosines(subject, rows).mean(1), kind="stable").tolist()
