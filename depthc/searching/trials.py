"""The paths tried on some inputs, what each earned, and which of them are worth keeping."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from depthc.searching.edits import Path
from depthc.searching.explorers import Explorer
from depthc.searching.problems.problem import Answer, Problem
from depthc.searching.settings import Settings

Run = Callable[[Mapping[int, Path]], Mapping[int, Answer]]  # A path for each of some inputs.


@dataclass
class Case:
    """Inputs that take one path together: a single one, or a whole data set."""

    problem: Problem
    rows: Sequence[int]
    trials: dict[Path, list[Answer]] = field(default_factory=dict)  # The untouched path is first.

    @property
    def untouched(self) -> Path:
        return next(iter(self.trials))

    def right(self, path: Path) -> list[float]:
        return list(map(self.problem.right, self.rows, self.trials[path]))

    def agreeing(self, path: Path) -> list[float]:
        return self._matching(path, self.untouched)

    def reward(self, path: Path, settings: Settings) -> float:
        match settings.reward:
            case "answer-key":
                earned = fmean(self.right(path))
            case "agreement":
                earned = fmean(self.agreeing(path))
            case "confidence":
                earned = fmean(answer.confidence for answer in self.trials[path])
            case _:  # A vote among the paths so far.
                earned = fmean(fmean(self._matching(path, other)) for other in self.trials)
        return earned - settings.length_penalty * len(path) / len(self.untouched)

    def pareto(self, settings: Settings, among: Iterable[Path] | None = None) -> dict[Path, float]:
        """Shortest first, each with a higher reward than the last. Of equals, the earliest."""
        rewards = {path: self.reward(path, settings) for path in among or self.trials}
        front: dict[Path, float] = {}
        for path in sorted(rewards, key=lambda path: (len(path), -rewards[path])):
            if all(rewards[path] > other for other in front.values()):
                front[path] = rewards[path]
        return front

    def best(self, settings: Settings, among: Iterable[Path] | None = None) -> Path:
        return list(self.pareto(settings, among))[-1]

    def chosen(self, settings: Settings) -> Path:
        """The best path, or the untouched one if none earned anything."""
        best = self.best(settings)
        return best if self.earns(best, settings) else self.untouched

    def earns(self, path: Path, settings: Settings) -> bool:
        return self.reward(path, replace(settings, length_penalty=0)) > 0

    def best_by_key(self) -> list[float]:
        return max(map(self.right, self.trials), key=sum)

    def _matching(self, path: Path, other: Path) -> list[float]:
        pairs = zip(self.trials[path], self.trials[other], strict=True)
        return [self.problem.match(ours.value, theirs.value) for ours, theirs in pairs]


def explore(
    explorers: Sequence[tuple[Case, Explorer]],
    run: Run,
    reward: Callable[[Case, Path], float | None],
    turns: Iterable[int],
) -> None:
    """Every case tries one path a turn, so that they share batches. A reward of None ends one."""
    waiting = [(case, explorer, next(explorer)) for case, explorer in explorers]
    for _ in turns:
        answers = run({row: path for case, _, path in waiting for row in case.rows})
        going = []
        for case, explorer, path in waiting:
            case.trials[path] = [answers[row] for row in case.rows]
            if (earned := reward(case, path)) is not None and (after := _sent(explorer, earned)):
                going.append((case, explorer, after))
        if not (waiting := going):
            return


def _sent(explorer: Explorer, reward: float) -> Path | None:
    try:
        return explorer.send(reward)
    except StopIteration:
        return None
