"""The methods that `train` knows. Each is a few rules, and the defaults that its paper has."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from depthc.errors import TrainingError
from depthc.fitting.influence import least_influential_first, token_cosines
from depthc.fitting.recipe import Recipe
from depthc.fitting.settling import can_settle, token_exit
from depthc.fitting.subject import Subject
from depthc.policies.gates import Certainty, ConstantGate, Patience, PooledLinear, SemanticGate
from depthc.policies.rules import LEAST_KEPT, Chain, Exit, Loop, Merge, Parallel, Rule, Skip
from depthc.runtime.plan import PARTS
from depthc.runtime.rows import Row
from depthc.runtime.tasks import Classifier

_MOST_PATIENCE = 8
_KEYS_SHARE = 0.2  # Of a block, with its attention.


@dataclass(frozen=True)
class Preset:
    rules: Sequence[Rule]
    backbone: str = "full"
    drop_rate: float = 0  # If set, all blocks train, each left out this often; the rules follow.
    sets_thresholds: bool = False  # Whether the exits' threshold is chosen after training.
    fitted_gates: bool = False  # Whether the gates already save what is wanted.


@dataclass(frozen=True)
class Methods:
    subject: Subject
    recipe: Recipe
    rows: Sequence[Row]

    def gates(self) -> Preset:
        return Preset([self._skip(block) for block in self._blocks])

    def half_gates(self) -> Preset:
        return Preset([self._skip(block, part) for block in self._blocks for part in PARTS])

    def token_gates(self) -> Preset:
        return Preset([Skip(block, self._gate(block), per_token=True) for block in self._blocks])

    def top_tokens(self) -> Preset:
        """From the second block. Every token still makes keys and values."""
        wanted = 1 - (1 - self.recipe.share) * len(self._blocks) / len(self._blocks[1:])
        keep = max((wanted - _KEYS_SHARE) / (1 - _KEYS_SHARE), LEAST_KEPT)
        return Preset([Skip(block, self._gate(block), keep=keep) for block in self._blocks[1:]])

    def merge(self) -> Preset:
        """In equal steps, to the end at which the blocks have the wanted share of the tokens."""
        steps = np.arange(1, len(self._blocks) + 1) / len(self._blocks)
        ends = np.geomspace(LEAST_KEPT, 1, 100)
        nearest = np.abs((ends[:, None] ** steps).mean(1) - self.recipe.share).argmin()
        return Preset([Merge(self._blocks, float(ends[nearest]))])

    def settle(self) -> Preset:
        if not can_settle(self.subject):
            raise TrainingError("The method 'settle' needs a tagger, or a model that finds spans.")
        return Preset([token_exit(self.subject, block) for block in self._blocks[:-1]])

    def loop(self) -> Preset:
        """One block stands for all between the first third and the last block."""
        count = self._count_from(4)
        body = count // 3
        chain = Chain([*range(body + 1), count - 1])
        return Preset([chain, Loop(body, self._gate(body), count - body - 1, self._generates)])

    def dense(self) -> Preset:
        return Preset([])

    def truncate(self) -> Preset:
        return Preset([Chain(range(self._kept))])

    def shortgpt(self) -> Preset:
        order = least_influential_first(self.subject, self.rows)
        return Preset([Chain(sorted(order[-self._kept :]))], "frozen")

    def angular(self) -> Preset:
        span = len(self._blocks) - self._kept
        angles = np.arccos(token_cosines(self.subject, self.rows, span).clip(-1, 1))
        start = int(angles.mean(1).argmin())
        return Preset([Chain([*self._blocks[:start], *self._blocks[start + span :]])], "lora")

    def layerdrop(self) -> Preset:
        count, kept = len(self._blocks), self._kept
        evenly = [place * count // kept for place in range(kept)]
        return Preset([Chain(evenly)], drop_rate=1 - kept / count)

    def entropy(self) -> Preset:
        exits = [Exit(block, self._head(), 0, Certainty()) for block in self._blocks[:-1]]
        return Preset(exits, "frozen", sets_thresholds=True)

    def patience(self) -> Preset:
        # The first exit has none before it to agree with. It is there to be remembered.
        exits = [Exit(0, self._head(), 0, ConstantGate(0))]
        for block in range(1, self._count_from(3) - 1):
            exits.append(Exit(block, self._head(), 0, Patience(), min(block, _MOST_PATIENCE)))
        return Preset(exits, sets_thresholds=True)

    def reorder(self) -> Preset:
        middle, blocks = self._middle, self._blocks
        chain = [*blocks[: middle[0]], *reversed(middle), *blocks[middle[-1] + 1 :]]
        return Preset([Chain(chain)], "frozen")

    def parallel(self) -> Preset:
        return Preset([Parallel(self._middle)], "frozen")

    @property
    def _blocks(self) -> range:
        return range(self.subject.block_count)

    @property
    def _kept(self) -> int:
        count = len(self._blocks)
        return min(max(1, round(self.recipe.share * count)), count - 1)

    @property
    def _middle(self) -> range:
        """As many blocks as a chain at this share would drop, but two at least."""
        size = max(2, len(self._blocks) - self._kept)
        start = (len(self._blocks) - size + 1) // 2
        return range(start, start + size)

    def _count_from(self, least: int) -> int:
        if len(self._blocks) < least:
            raise TrainingError(
                f"The method {self.recipe.method!r} needs {least} blocks or more; the model has "
                f"{len(self._blocks)}."
            )
        return len(self._blocks)

    @property
    def _generates(self) -> bool:
        return self.subject.captured.origin.generates

    def _skip(self, block: int, part: str | None = None) -> Skip:
        return Skip(block, self._gate(block), part, per_token=self._generates)

    def _gate(self, block: int) -> SemanticGate:
        recipe, width = self.recipe, self.subject.captured.width_at(block)
        return SemanticGate(width, recipe.gate_width, recipe.pooling, self._generates)

    def _head(self) -> PooledLinear:
        task = self.subject.task
        if not isinstance(task, Classifier) or task.multi_label or self._generates:
            raise TrainingError(
                f"The method {self.recipe.method!r} needs a model that chooses one class. For "
                "exits on this one, use a Budget."
            )
        return PooledLinear(self.subject.width, len(task.labels))


METHODS: dict[str, Callable[[Methods], Preset]] = {
    name.replace("_", "-"): method for name, method in vars(Methods).items() if name[0] != "_"
}
