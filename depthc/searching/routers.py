"""Routers that choose to skip, run or repeat each block, learned from searched paths."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from depthc.policies.routers import WindowRouter
from depthc.policies.rules import Route
from depthc.progress import track
from depthc.searching.edits import MOST_TURNS, Path, is_routable
from depthc.searching.problems.problem import Problem, Walk
from depthc.searching.settings import Settings
from depthc.searching.trials import Case

_RATE, _BATCH = 1e-3, 16
_EPOCHS, _LEAST_STEPS = 25, 200
_FOCUS = 2  # The focal loss's exponent.
_OVERLAP = 0.999  # In the effective number of a class's rows.


def lessons(cases: Sequence[Case], settings: Settings) -> dict[int, Path]:
    """For each input, the shortest of its best paths that routers can take, if it earns at all."""
    best = ((case, case.best(settings, filter(is_routable, case.trials))) for case in cases)
    return {case.rows[0]: path for case, path in best if case.earns(path, settings)}


@torch.enable_grad()
def train_routers(problem: Problem, paths: Mapping[int, Path], settings: Settings) -> list[Route]:
    subject = problem.subject
    blocks, generates = range(subject.block_count), subject.captured.origin.generates
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        routers = [WindowRouter(subject.width, normed=generates) for _ in blocks]
        a_row = 4 * len(blocks) * routers[0].settings["windows"] * subject.width
        rows = list(paths)[: max(_BATCH, int(settings.memory_mb * 1e6 / a_row))]
        rows, pooled, present = _observe(problem, routers[0], {row: paths[row] for row in rows})
        turns = torch.tensor([[paths[row].count(block) for row in rows] for block in blocks])
        weights = _class_weights(turns)
        weights_of = [weight for router in routers for weight in router.parameters()]
        optimizer = torch.optim.AdamW(weights_of, _RATE, fused=True)
        steps = max(_LEAST_STEPS, _EPOCHS * math.ceil(len(rows) / _BATCH))
        for _ in track(range(steps), "Training the routers"):
            drawn = torch.randperm(len(rows))[:_BATCH]
            scores = [
                r.decide(p[drawn], present[drawn]) for r, p in zip(routers, pooled, strict=True)
            ]
            _focal_loss(torch.stack(scores), turns[:, drawn], weights).backward()
            optimizer.step()
            optimizer.zero_grad()
    return [Route(block, routers[block].eval()) for block in blocks]


@torch.no_grad()
def _observe(
    problem: Problem, router: WindowRouter, paths: Mapping[int, Path]
) -> tuple[list[int], Tensor, Tensor]:
    """What each block's router reads along the labelled paths: [blocks, rows, windows, width]."""
    groups, seen = problem.groups(list(paths)), []
    for group in track(groups, "Following the paths"):
        batch = problem.batch(group, Counter())
        walks = [Walk(place, paths[row], batch.starts[place]) for place, row in enumerate(group)]
        by_walk: list[list[tuple[Tensor, Tensor]]] = [[] for _ in walks]
        for block in range(problem.subject.block_count):
            for walk, row, own in zip(walks, group, by_walk, strict=True):
                prompt = walk.hidden.flatten(1)[None, : len(problem.prompts[row].ids)].cpu()
                own.append(router.windows(prompt, torch.ones(prompt.shape[:2], dtype=torch.bool)))
            for turn in range(MOST_TURNS):
                due = [walk for walk in walks if walk.path.count(block) > turn]
                for walk, visit in zip(due, batch.block(block, due) if due else (), strict=True):
                    walk.advance(visit)
        seen += [(torch.cat([pooled for pooled, _ in own]), own[0][1]) for own in by_walk]
    pooled, present = zip(*seen, strict=True)
    return [row for group in groups for row in group], torch.stack(pooled, 1), torch.cat(present)


def _class_weights(turns: Tensor) -> Tensor:
    counts = turns.flatten().bincount(minlength=MOST_TURNS + 1)
    weights = ((1 - _OVERLAP) / (1 - _OVERLAP**counts)).where(counts > 0, 0)
    return weights / weights[counts > 0].mean()


def _focal_loss(scores: Tensor, turns: Tensor, weights: Tensor) -> Tensor:
    logs = scores.log_softmax(-1).gather(-1, turns.unsqueeze(-1)).squeeze(-1)
    return -(weights[turns] * (1 - logs.exp()) ** _FOCUS * logs).mean()
