"""Runs a path for each of some inputs, and computes nothing that it has computed before."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np
import torch

from depthc.fitting.products import OneDnnProducts
from depthc.searching.edits import Path
from depthc.searching.prefixes import PrefixTree
from depthc.searching.problems.problem import Answer, Problem, Walk, in_step


class Evaluator:
    def __init__(self, problem: Problem, most_bytes: float) -> None:
        self.problem = problem
        self.tree = PrefixTree(most_bytes)
        self.cost: Counter[str] = Counter()  # "paths", "blocks", "flops" and "seconds".
        self._answers: dict[tuple[int, Path], Answer] = {}

    def run(self, paths: Mapping[int, Path]) -> dict[int, Answer]:
        """The inputs must be of one of the problem's groups."""
        if new := {row: path for row, path in paths.items() if (row, path) not in self._answers}:
            began = time.perf_counter()
            with OneDnnProducts():
                self._answers.update(zip(new.items(), next(self._draws(new, None)), strict=True))
            self.cost["seconds"] += time.perf_counter() - began  # type: ignore[assignment]
            self.cost["paths"] += len(new)
        return {row: self._answers[row, path] for row, path in paths.items()}

    def sample(self, paths: Mapping[int, Path], rng: np.random.Generator) -> Iterator[list[Answer]]:
        """Answers drawn at temperature 1, without end."""
        return self._draws(paths, rng)

    @torch.inference_mode()
    def _draws(
        self, paths: Mapping[int, Path], rng: np.random.Generator | None
    ) -> Iterator[list[Answer]]:
        batch = self.problem.batch(list(paths), self.cost)
        walks = [
            Walk.resumed(place, path, batch.starts[place], self.tree.along(row, path))
            for place, (row, path) in enumerate(paths.items())
        ]
        for block, due in in_step(walks):
            for walk, visit in zip(due, batch.block(block, due), strict=True):
                walk.advance(visit)
                self.tree.add(batch.rows[walk.place], walk.path[: walk.done], visit)
            self.cost["blocks"] += len(due)
        for row, path in paths.items():
            self.tree.along(row, path)
        yield from batch.answers(walks, rng)
