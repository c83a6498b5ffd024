"""The model that is being fitted or trained, with what every step needs to know about it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from depthc.backends.target import Target
from depthc.backends.torch import TorchEngine
from depthc.compiler.graphs import dims
from depthc.compiler.program import Program
from depthc.errors import PolicyError
from depthc.evaluation.data import Example
from depthc.evaluation.encoding import encode_examples
from depthc.evaluation.running import READINGS, run_rows
from depthc.evaluation.scoring import Scoring, scoring_of
from depthc.fitting.observe import on_fitting_device
from depthc.fitting.products import fast_products
from depthc.passes.pipeline import apply_policy
from depthc.policies.policy import Policy
from depthc.runtime.plan import Step
from depthc.runtime.rows import Row
from depthc.runtime.tasks import Classifier, Regressor, Task
from depthc.runtime.text import TextEncoder
from depthc.sources import SourceModel


@dataclass(frozen=True)
class Subject:
    source: SourceModel
    captured: Program
    encoder: Any  # A TextEncoder or an ImageEncoder.
    task: Any
    # In blocks. A gate costs kernel launches and a branch; this is generous, so that rare ones go.
    gate_cost: float = 0.02

    @classmethod
    def of(cls, source: SourceModel, captured: Program, user: str, sample: Any = "") -> Subject:
        """`user` names the feature, for errors. `sample` is one of the data's inputs."""
        encoder, task = source.encoder(captured), source.task(captured)
        if captured.origin.generates:
            task = Classifier([], multi_label=False)  # Of each next token.
        if task is None:
            raise PolicyError(
                f"{user} must know what the model's answer is, and cannot tell from its outputs "
                f"{captured.signature.outputs}. Load it with a head, as "
                "AutoModelForSequenceClassification does; docs/tasks.md lists the others. A Chain "
                "or your own gates suit any model."
            )
        if encoder is None:
            raise PolicyError(
                f"{user} reads texts or images, so it needs the model's tokenizer or an image "
                "processor that resizes, crops and normalizes (pass processor=), and a model that "
                "takes no other inputs than theirs."
            )
        return cls(source, captured, encoder, task.suited(sample))

    def encode(self, examples: Sequence[Example]) -> list[Row]:
        return encode_examples(self.task, self.encoder, examples)

    @cached_property
    def scoring(self) -> Scoring:
        return scoring_of(self.task)

    @property
    def reads_text(self) -> bool:
        return isinstance(self.encoder, TextEncoder)

    @property
    def answers_rows(self) -> bool:
        """Whether a row's answer is its logits, as exits and labels can give it."""
        return isinstance(self.task, Classifier | Regressor)

    @property
    def has_one_stream(self) -> bool:
        return not self.captured.bridges and len(dims(self.captured.stream_at(0))) == 3

    @property
    def block_count(self) -> int:
        return self.captured.origin.block_count

    @property
    def width(self) -> int:
        return self.captured.width_at(self.block_count - 1)

    @property
    def output(self) -> str:
        return self.captured.signature.outputs[0]

    @cached_property
    def dense(self) -> Program:
        return apply_policy(self.captured, Policy())

    @cached_property
    def plain(self) -> Program:
        """Every block, in full: unlike `dense`, its last is never narrowed."""
        return self.dense if self.captured.origin.generates else self.captured

    @cached_property
    def dense_plan(self) -> list[Step]:
        return Target().plan(self.dense)

    @cached_property
    def plain_plan(self) -> list[Step]:
        return Target("torch").plan(self.plain)

    def interpret(
        self,
        program: Program,
        rows: Sequence[Row],
        description: str,
        task: Task | None = None,
        roughly: bool = False,
    ) -> dict[str, Any]:
        """As `run_rows`. `roughly` is for runs that only teach or rank."""
        with on_fitting_device(program), fast_products(self.width, roughly):
            return run_rows(TorchEngine(program), self.encoder, rows, description, task)

    def original_readings(self, rows: Sequence[Row]) -> list[Any]:
        return self.interpret(self.dense, rows, "Running the original", self.task)[READINGS]

    def block_flops(self, rows: Sequence[Row]) -> np.ndarray:
        """Each block's share of the dense model's."""
        flops = step_flops(self.dense_plan, rows)
        return flops[[bool(step.blocks) for step in self.dense_plan]] / flops.sum()


def step_flops(plan: Sequence[Step], rows: Sequence[Row]) -> np.ndarray:
    """The FLOPs of one turn of each step, on a row of average length."""
    length = np.mean([row.length for row in rows])
    by_token = [step.token_cost + step.token_pair_cost * length for step in plan]
    return np.array([step.cost.at(length, length) for step in plan]) + np.array(by_token) * length
