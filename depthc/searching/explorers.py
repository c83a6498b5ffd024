"""Two ways to choose the next path to try: the tree search, and its random control.

Both start with the untouched path, never propose a path twice, and end when there is none left.
"""

from __future__ import annotations

import math
import random
from collections.abc import Generator
from dataclasses import dataclass, field

from depthc.searching.edits import Edits, Path

Explorer = Generator[Path, float, None]  # Gives a path, and is sent its reward.


@dataclass(eq=False)
class _Node:
    path: Path
    total: float = 0
    visits: int = 0
    children: list[_Node] = field(default_factory=list)  # Those with paths left below them.
    untried: list[Path] | None = None  # Longest first. Listed when first needed.


class _Frontier:
    def __init__(self, edits: Edits, rng: random.Random) -> None:
        self.edits, self.rng = edits, rng
        self.tried = {edits.untouched}

    def untried(self, node: _Node) -> list[Path]:
        if node.untried is None:
            found = self.edits.of(node.path)
            node.untried = sorted(self.rng.sample(found, len(found)), key=len, reverse=True)
        while node.untried and node.untried[-1] in self.tried:
            node.untried.pop()
        return node.untried

    def take(self, node: _Node, at_random: bool) -> _Node:
        """A new child: any, or one of the shortest. The last untried path is always new."""
        untried = self.untried(node)
        while True:
            path = untried.pop(self.rng.randrange(len(untried)) if at_random else -1)
            if path not in self.tried:
                self.tried.add(path)
                return _Node(path)


def tree_search(edits: Edits, rng: random.Random) -> Explorer:
    """The score has no value for a child with no visits, so that gets its parent's mean, once."""
    settings, frontier, root = edits.settings, _Frontier(edits, rng), _Node(edits.untouched)

    def score(parent: _Node, mean: float, visits: int, path: Path) -> float:
        bonus = settings.exploration * math.sqrt(math.log(parent.visits) / visits)
        return mean + bonus - settings.length_weight * len(path) / edits.block_count

    def descend(node: _Node) -> _Node | None:
        untried = frontier.untried(node)
        scores = {c: score(node, c.total / c.visits, c.visits, c.path) for c in node.children}
        if untried:
            at_random = rng.random() < settings.random_child
            fresh = score(node, node.total / node.visits, 1, untried[-1])
            if at_random or fresh > max(scores.values(), default=-math.inf):
                node.children.append(frontier.take(node, at_random))
                return node.children[-1]
        return max(scores, key=scores.__getitem__, default=None)

    line = [root]
    while line:
        if line[-1].visits == 0:
            reward = yield line[-1].path
            for node in line:
                node.total, node.visits = node.total + reward, node.visits + 1
            line = [root]
        elif (child := descend(line[-1])) is not None:
            line.append(child)
        elif (spent := line.pop()) is not root:
            line[-1].children.remove(spent)


def random_edits(edits: Edits, rng: random.Random) -> Explorer:
    """A random edit of a random earlier path, whatever the rewards."""
    frontier, nodes = _Frontier(edits, rng), [_Node(edits.untouched)]
    yield edits.untouched
    while nodes:
        node = rng.choice(nodes)
        if frontier.untried(node):
            nodes.append(frontier.take(node, at_random=True))
            yield nodes[-1].path
        else:
            nodes.remove(node)
