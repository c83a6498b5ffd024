"""How deep each word or patch of a few inputs went, for the report."""

from __future__ import annotations

import base64
import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from depthc.compiler.fixed import FixedRouting
from depthc.compiler.flops import unpriced_plan
from depthc.compiler.program import Program
from depthc.fitting.subject import Subject
from depthc.runtime.plan import follow, follow_grid

_THUMBNAIL = 160
_MOST_SPECIAL_TOKENS = 8  # That come before the patches. More than these come after them.


def depth_maps(subject: Subject, program: Program, rows: Sequence[Any]) -> list[dict[str, Any]]:
    """None unless tokens are routed."""
    if not (program.routes_tokens or any(isinstance(op, FixedRouting) for op in program.body)):
        return []
    maps = []
    for row in rows:
        depths = _depths(program, program.tensors(subject.encoder.feed([row])))
        if subject.reads_text:
            maps.append({"tokens": subject.encoder.names(row), "depths": depths.tolist()})
        else:
            maps.append({"image": _thumbnail(row.array), "depths": _patches(depths, row.array)})
    return maps


@torch.no_grad()
def _depths(program: Program, inputs: Any) -> np.ndarray:
    """For one row. A token that is merged into another has stopped."""
    state, plan, spared = program.embed(inputs), unpriced_plan(program), np.zeros(1, int)
    for op in program.body:
        if isinstance(op, FixedRouting) and len(state.rows):
            own = len(op.blocks) - op.route(op.given(state)).depths[0].numpy()
            spared = own + spared if len(spared) in (1, len(own)) else spared
        state = op(state)
    route = torch.stack(state.route, 1).numpy() if state.route else None
    if program.routes_tokens and route is not None:
        return follow_grid(plan, route[None], np.ones((1, len(route)), bool), 0)[2][0]
    return len(follow(plan, route, np.ones(1, int), 0)[0][0]) - spared


def _patches(depths: np.ndarray, pixels: np.ndarray) -> list[list[int]]:
    """The finest grid of square patches for which there are enough tokens."""
    grids = ([math.ceil(side / size) for side in pixels.shape[:2]] for size in range(1, 2**16))
    grid = next(grid for grid in grids if math.prod(grid) <= len(depths))
    spare = len(depths) - math.prod(grid)
    return (
        depths[spare if spare <= _MOST_SPECIAL_TOKENS else 1 :][: math.prod(grid)]
        .reshape(grid)
        .tolist()
    )


def _thumbnail(pixels: np.ndarray) -> str:
    image, file = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    image.save(file, "JPEG")
    return base64.b64encode(file.getvalue()).decode()
