"""What tuning learns from: the user's rows and rewordings of them, with the answers to give."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from accelerate import PartialState
from torch import Tensor

from depthc.evaluation.scoring import truth_of
from depthc.fitting.augment import rewordings
from depthc.fitting.observe import on_fitting_device
from depthc.fitting.products import fast_products, fitting_device
from depthc.fitting.split import Item
from depthc.fitting.subject import Subject
from depthc.progress import track
from depthc.runtime.rows import Row, in_row_order
from depthc.runtime.tasks import Regressor
from depthc.runtime.tasks.rows import RowTask
from depthc.training.checkpoint import Checkpoints
from depthc.training.lessons import Lessons, check_varied
from depthc.training.objective import Objective

_MOST_REWORDINGS_A_ROW = 4


def checked_labels(task: RowTask, rows: Sequence[Item]) -> np.ndarray | None:
    """The rows' labels, if they have any, and can be learned from."""
    examples = [example for example, _ in rows]
    if (truth := truth_of(task, examples)) is not None:
        check_varied(task, truth, "The labels")
    return truth


@dataclass(frozen=True)
class Teacher:
    subject: Subject
    objective: Objective
    checkpoints: Checkpoints
    tokens: float  # How many the original may read.

    def lessons(
        self,
        rows: Sequence[Item],
        answered: dict[Row, Tensor],
        truth: np.ndarray | None,
        follow_labels: bool,
    ) -> Lessons:
        """`answered` holds logits that are known already, for some of the rows and for others.

        A label stands in for the original on rows that it has no time to read. With
        `follow_labels`, it counts as much as the original on the others too.
        """
        task, usual = self.subject.task, torch.stack(list(answered.values()))
        if truth is None:
            check_varied(task, task.decide(usual.numpy()), "The model's own answers")
        own = [tokens for _, tokens in rows]
        unread = [tokens for tokens in own if tokens not in answered]
        asked = _within(unread, self.tokens / 2) if truth is None or not follow_labels else []
        asked += self._rewordings(rows, self.tokens - sum(row.length for row in asked))
        logits = answered | dict(zip(asked, self._answers(asked), strict=True))
        if truth is not None:
            for row, label in zip(own, self._as_logits(truth, usual), strict=True):
                if follow_labels or row not in logits:
                    logits[row] = (label + logits.get(row, label)) / 2
        targets = self.objective.targets(torch.stack(list(logits.values())))
        return Lessons(self.subject.encoder, list(logits), targets)

    def _rewordings(self, rows: Sequence[Item], tokens: float) -> list[Row]:
        encoder, mean_length = self.subject.encoder, np.mean([row.length for _, row in rows])
        count = min(int(tokens / mean_length), _MOST_REWORDINGS_A_ROW * len(rows))
        return encoder.encode(rewordings(self.subject, rows, count))

    def _as_logits(self, truth: np.ndarray, usual: Tensor) -> Tensor:
        """A label, given as firmly as the original usually gives its own answers."""
        labels, task = torch.from_numpy(truth).float(), self.subject.task
        if isinstance(task, Regressor):
            return labels
        usual = self.objective.centred(usual)
        chosen = torch.from_numpy(task.decide(usual.numpy()))
        return torch.lerp(usual[~chosen].mean(), usual[chosen].mean(), labels)

    @torch.no_grad()
    def _answers(self, rows: Sequence[Row]) -> Sequence[Tensor]:
        """The original's logits. This takes minutes, so it is saved as it goes."""
        if not rows:
            return []
        encoder, device = self.subject.encoder, fitting_device()
        checkpoint = self.checkpoints.of_run(self.subject.source.fingerprint, rows)
        batches, saved = encoder.batches(rows, 128), checkpoint.read()
        done = [] if saved is None else list(saved["logits"].split(saved["sizes"].tolist()))
        leads, saved_at = PartialState(cpu=device.type == "cpu").is_main_process, time.monotonic()
        with (
            on_fitting_device(self.subject.dense) as dense,
            fast_products(self.subject.width, roughly=True),
        ):
            for batch in track(batches[len(done) :], "Asking the original"):
                feed = encoder.feed([rows[index] for index in batch])
                state = dense.embed(dense.tensors(feed))
                for op in [*dense.body, dense.head]:
                    state = op(state)
                done.append(state.answers[0].float().cpu())
                due = time.monotonic() - saved_at >= self.checkpoints.seconds
                if leads and (due or len(done) == len(batches)):
                    sizes = torch.tensor(list(map(len, done)))
                    checkpoint.save({"logits": torch.cat(done), "sizes": sizes})
                    saved_at = time.monotonic()
        return list(torch.from_numpy(in_row_order(batches, done)))


def _within(rows: Sequence[Row], tokens: float) -> list[Row]:
    totals = itertools.accumulate(row.length for row in rows)
    return [row for row, total in zip(rows, totals, strict=True) if total <= tokens]
