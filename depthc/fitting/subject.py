"""The model that is being fitted or trained, with what every step needs to know about it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from depthc.backends.target import Target
from depthc.backends.torch import TorchEngine
from depthc.compiler.graphs import dims
from depthc.compiler.program import Program
from depthc.errors import PolicyError
from depthc.evaluation.running import run_rows
from depthc.evaluation.tasks import Task
from depthc.fitting.observe import on_fitting_device
from depthc.passes.pipeline import apply_policy
from depthc.policies.policy import Policy
from depthc.runtime.classifier import Classifier
from depthc.runtime.plan import Step
from depthc.runtime.text import TextEncoder, Tokens
from depthc.sources import SourceModel


@dataclass(frozen=True)
class Subject:
    source: SourceModel
    captured: Program
    encoder: TextEncoder
    task: Task
    # In blocks. A gate costs kernel launches and a branch; this is generous, so that rare ones go.
    gate_cost: float = 0.02

    @classmethod
    def of(cls, source: SourceModel, captured: Program, user: str) -> Subject:
        """`user` names the feature, for errors."""
        encoder, task = source.encoder(captured), source.task(captured)
        if captured.origin.generates:
            task = Classifier([], multi_label=False)  # Of each next token.
        if task is None or len(dims(captured.embed.piece.stream)) != 3:
            raise PolicyError(
                f"{user} fits language models, and classifiers and regressors whose one output is "
                f"[rows, classes] or [rows, 1]; this model gives "
                f"{captured.signature.outputs}. "
                "Load it with AutoModelForSequenceClassification. A Chain or your own gates suit "
                "any model."
            )
        if encoder is None:
            raise PolicyError(
                f"{user} reads text, so it needs the model's tokenizer (pass processor=), and a "
                "model whose inputs are among input_ids, attention_mask and token_type_ids."
            )
        return cls(source, captured, encoder, task)

    @property
    def block_count(self) -> int:
        return self.captured.origin.block_count

    @property
    def width(self) -> int:
        return dims(self.captured.embed.piece.stream)[2]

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
        self, program: Program, rows: Sequence[Tokens], description: str
    ) -> dict[str, np.ndarray]:
        with on_fitting_device(program):
            return run_rows(TorchEngine(program), self.encoder, rows, description)

    def original_logits(self, rows: Sequence[Tokens]) -> np.ndarray:
        return self.interpret(self.dense, rows, "Running the original")[self.output]


def step_flops(plan: Sequence[Step], rows: Sequence[Tokens]) -> np.ndarray:
    """The FLOPs of one turn of each step, on a row of average length."""
    length = np.mean([len(row.ids) for row in rows])
    return np.array([step.cost.at(length, length) for step in plan])
