"""Runs a search and its controls, group by group."""

from __future__ import annotations

import functools
import itertools
import random
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np

from depthc.progress import track
from depthc.searching.edits import Edits, Path
from depthc.searching.evaluator import Evaluator
from depthc.searching.explorers import Explorer, random_edits, tree_search
from depthc.searching.journal import Journal
from depthc.searching.problems.problem import Answer, Problem
from depthc.searching.settings import Settings
from depthc.searching.trials import Case, Run, explore
from depthc.spans import format_blocks, parse_blocks

_CANDIDATES = 16  # Of the paths tried on some inputs, those that are then tried on all.


@dataclass
class Found:
    """Each control has, for every input, how right it got with the answer key's help."""

    cases: list[Case] = field(default_factory=list)
    random: list[float] = field(default_factory=list)
    sampling: list[float] = field(default_factory=list)
    cost: Counter[str] = field(default_factory=Counter)  # Of the search alone.


class Experiment:
    def __init__(self, problem: Problem, settings: Settings, journal: Journal) -> None:
        self.problem, self.settings, self.journal = problem, settings, journal
        self.edits = Edits(settings, problem.subject.block_count)
        self.most_bytes = settings.memory_mb * 1e6
        self.has_controls = settings.controls and problem.keys is not None

    def for_each_input(self, rows: Sequence[int]) -> Found:
        found, groups = Found(), self.problem.groups(rows)
        work = functools.partial(self._group, count=len(groups))
        parts = self.journal.map("group", list(enumerate(groups)), work)
        for group, part in zip(groups, parts, strict=True):
            for row, trials in zip(group, part["trials"], strict=True):
                tried = {tuple(parse_blocks(path)): [Answer(*a)] for path, a in trials.items()}
                found.cases.append(Case(self.problem, [row], tried))
            found.random += part["random"]
            found.sampling += part["sampling"]
            found.cost.update(part["cost"])
        return found

    def for_all(self, rows: Sequence[int]) -> Found:
        groups = self.problem.groups(rows)
        rows = list(itertools.chain(*groups))
        evaluators = [Evaluator(self.problem, self.most_bytes / len(groups)) for _ in groups]
        found = Found([Case(self.problem, rows)])

        def run(paths: Mapping[int, Path], cost: Counter[str]) -> dict[int, Answer]:
            def work(number: int) -> Any:
                evaluator = evaluators[number]
                evaluator.cost.clear()
                answers = evaluator.run({row: paths[row] for row in groups[number]})
                return list(answers.values()), evaluator.cost

            parts = self.journal.map(format_blocks(paths[rows[0]]), range(len(groups)), work)
            for _, spent in parts:
                cost.update(spent)
            return dict(zip(rows, (Answer(*a) for own, _ in parts for a in own), strict=True))

        self._search(found.cases, functools.partial(run, cost=found.cost), "Searching")
        if self.has_controls:
            found.random = self._random([rows], functools.partial(run, cost=Counter()))

            def draws(number: int) -> list[list[float]]:
                return list(self._draws(evaluators[number], groups[number]))

            table = np.hstack(self.journal.map("sampling", range(len(groups)), draws))
            found.sampling = table[table.sum(1).argmax()].tolist()
        return found

    def shared(self, name: str, rows: Sequence[int], paths: Iterable[Path]) -> Case:
        """The untouched path and these, each on all of the rows."""
        groups = self.problem.groups(rows)
        paths = list(dict.fromkeys([self.edits.untouched, *paths]))

        def work(group: list[int]) -> list[list[Answer]]:
            evaluator = Evaluator(self.problem, self.most_bytes)
            tried = self._track(paths, f"Trying {name} paths")
            return [list(evaluator.run(dict.fromkeys(group, path)).values()) for path in tried]

        parts = self.journal.map(" ".join([name, *map(format_blocks, paths)]), groups, work)
        trials = {p: [Answer(*a) for part in parts for a in part[i]] for i, p in enumerate(paths)}
        return Case(self.problem, list(itertools.chain(*groups)), trials)

    def candidates(self, cases: Sequence[Case]) -> list[Path]:
        """The paths that most outdid an input's others: the best of each length, then the next."""
        gains = Counter[Path]()
        for case in cases:
            rewards = {path: case.reward(path, self.settings) for path in case.trials}
            usual = fmean(rewards.values())
            gains.update({path: reward - usual for path, reward in rewards.items()})
        del gains[self.edits.untouched]
        of_its_length, ranks = Counter[int](), {}
        for path, _ in gains.most_common():
            of_its_length[len(path)] += 1
            ranks[path] = of_its_length[len(path)]
        return sorted(ranks, key=ranks.__getitem__)[: min(_CANDIDATES, self.settings.simulations)]

    def _group(self, numbered: tuple[int, list[int]], count: int) -> dict[str, Any]:
        number, rows = numbered
        evaluator = Evaluator(self.problem, self.most_bytes)
        cases = [Case(self.problem, [row]) for row in rows]
        self._search(cases, evaluator.run, f"Searching group {number + 1} of {count}")
        trials = [{format_blocks(p): answers[0] for p, answers in c.trials.items()} for c in cases]
        part: Any = {"trials": trials, "cost": evaluator.cost.copy(), "random": [], "sampling": []}
        if self.has_controls:
            part["random"] = self._random([[row] for row in rows], evaluator.run)
            best = np.zeros(len(rows))
            for draw in self._draws(evaluator, rows):
                if (best := np.maximum(best, draw)).min() == 1:
                    break
            part["sampling"] = best.tolist()
        return part

    def _search(self, cases: Sequence[Case], run: Run, description: str) -> None:
        reward = functools.partial(Case.reward, settings=self.settings)
        explore(self._explorers(cases, tree_search), run, reward, self._turns(description))

    def _random(self, rows: Sequence[Sequence[int]], run: Run) -> list[float]:
        """One that is wholly right can do no better, so it stops there."""
        cases = [Case(self.problem, own) for own in rows]
        explorers, turns = self._explorers(cases, random_edits), self._turns("Random edits")
        explore(explorers, run, lambda case, path: None if min(case.right(path)) == 1 else 0, turns)
        return [right for case in cases for right in case.best_by_key()]

    def _draws(self, evaluator: Evaluator, rows: Sequence[int]) -> Iterable[list[float]]:
        """How right the untouched model is: with its likeliest answers, then with each sample."""
        paths = dict.fromkeys(rows, self.edits.untouched)
        samples = evaluator.sample(paths, np.random.default_rng([self.settings.seed, *rows]))
        draws = itertools.chain([list(evaluator.run(paths).values())], samples)
        for _, answers in zip(self._turns("Sampling"), draws, strict=False):
            yield list(map(self.problem.right, rows, answers))

    def _explorers(
        self, cases: Sequence[Case], kind: Callable[[Edits, random.Random], Explorer]
    ) -> list[tuple[Case, Explorer]]:
        seeds = (f"{self.settings.seed} {kind.__name__} {case.rows[0]}" for case in cases)
        return [(c, kind(self.edits, random.Random(s))) for c, s in zip(cases, seeds, strict=True)]

    def _turns(self, description: str) -> Iterable[int]:
        return self._track(range(1 + self.settings.simulations), description)

    def _track(self, items: Any, description: str) -> Iterable[Any]:
        return track(items, description) if self.journal.processes.is_main_process else items
