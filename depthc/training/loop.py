"""The training loop, on accelerate. The same run gives the same result on any number of processes.

Every process plans the same batches and takes its share of each one's rows.
"""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import broadcast_object_list

from depthc.errors import TrainingError
from depthc.progress import say, track
from depthc.training.checkpoint import Checkpoint
from depthc.training.learner import Learner, Rates
from depthc.training.lessons import Batch
from depthc.training.memory import release_freed_memory

_RAMP = 0.06  # The share of the steps over which the learning rates rise.
_MOST_GRADIENT_NORM = 1.0
_LEAST_BF16_WIDTH = 256  # Below this the casts cost more than the products gain.

SHUT_REMEDY = "Lower the penalty, or ask for a larger share of the FLOPs."


@dataclass(frozen=True)
class Trained:
    steps: int
    resumed_at: int
    seconds: float  # Since the run started or resumed.
    processes: int
    precision: str


def run_training(
    learner: Learner, batches: Sequence[Batch], rates: Rates, checkpoint: Checkpoint
) -> Trained:
    """Trains the learner's weights in place, and the gates and heads that they came from."""
    began = time.perf_counter()
    release_freed_memory()
    try:
        loop = _Loop(learner, batches, rates, checkpoint)
        start = loop.run()
    finally:
        learner.to("cpu")
    learner.write_back()
    release_freed_memory()
    processes, precision = loop.accelerator.num_processes, "bf16" if loop.bf16 else "fp32"
    return Trained(len(batches), start, time.perf_counter() - began, processes, precision)


def stopped(cause: str, remedy: str, checkpoint: Checkpoint) -> TrainingError:
    kept = "No checkpoint had been written yet."
    if checkpoint.latest is not None:
        kept = f"The last good checkpoint is {checkpoint.latest}."
    return TrainingError(f"{cause} {remedy} {kept}")


def bf16_is_faster(device: torch.device, width: int) -> bool:
    """Emulated bf16 is slower than fp32, so the hardware must have it."""
    if width < _LEAST_BF16_WIDTH:
        return False
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))


class _Loop:
    def __init__(
        self, learner: Learner, batches: Sequence[Batch], rates: Rates, checkpoint: Checkpoint
    ) -> None:
        self.learner = learner
        self.batches = batches
        self.checkpoint = checkpoint
        # A step leaves out the blocks that it drops, and in warm-up the gates.
        sharing = DistributedDataParallelKwargs(find_unused_parameters=True)
        self.accelerator = Accelerator(
            cpu=not torch.cuda.is_available(), mixed_precision="no", kwargs_handlers=[sharing]
        )
        self.model = self.accelerator.prepare_model(learner)
        self.optimizer = torch.optim.AdamW(learner.parameter_groups(rates), fused=True)
        self.peaks = [group["lr"] for group in self.optimizer.param_groups]
        width = learner.program.width_at(learner.program.origin.block_count - 1)
        self.bf16 = bf16_is_faster(self.accelerator.device, width)
        self.saved_at = time.monotonic()

    @torch.enable_grad()
    def run(self) -> int:
        """Gives the step that it started from."""
        start, steps = self._restore(), range(len(self.batches))
        leads = self.accelerator.is_main_process
        for step in track(steps[start:], "Training") if leads else steps[start:]:
            self._step(step)
        return start

    def _restore(self) -> int:
        # Only the first process touches the disk, so machines need not share one.
        leads = self.accelerator.is_main_process
        if leads:
            self.checkpoint.check_writable()
        (saved,) = broadcast_object_list([self.checkpoint.read() if leads else None])
        if saved is None:
            return 0
        start = self.checkpoint.restore(saved, self.learner, self.optimizer)
        if leads:
            say(f"Resuming at step {start} of {len(self.batches)}, from {self.checkpoint.latest}")
        return start

    def _step(self, step: int) -> None:
        steps = len(self.batches)
        loss, work, opened, due = self._gradients(step)
        norm = torch.nn.utils.clip_grad_norm_(self.learner.trainable, _MOST_GRADIENT_NORM)
        if not math.isfinite(loss + float(norm)):
            raise stopped(
                f"The loss or its gradient became NaN or infinite at step {step + 1} of {steps}.",
                "Lower the learning rates, and check the labels and the model's weights.",
                self.checkpoint,
            )
        # Before the update, because only these weights are known to give a finite loss.
        if due:
            self._save(step)
        for group, peak in zip(self.optimizer.param_groups, self.peaks, strict=True):
            group["lr"] = peak * min(
                (step + 1) / (_RAMP * steps), (1 - step / steps) / (1 - _RAMP), 1
            )
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.learner.after_step(work, opened, step, steps)
        if self.learner.pressure and self.learner.pressure.collapsed(steps):
            cause = (
                f"The gates collapsed to nothing: by step {step + 1} all were shut for all rows."
            )
            raise stopped(cause, SHUT_REMEDY, self.checkpoint)

    def _gradients(self, step: int) -> list[float]:
        """The whole batch's mean loss, work and share of open gates, and whether a save is due."""
        accelerator, batch = self.accelerator, self.batches[step]
        mine = batch.rows[accelerator.process_index :: accelerator.num_processes]
        # A process with no row must still take part, so it runs one at a weight of zero.
        with torch.autocast(accelerator.device.type, torch.bfloat16, enabled=self.bf16):
            by_row = self.model(replace(batch, rows=mine or batch.rows[:1]), step)
        figures = by_row.sum(0) * (bool(mine) / len(batch.rows))
        accelerator.backward(figures[0] * accelerator.num_processes)  # Gradients are averaged.
        waited = time.monotonic() - self.saved_at >= self.checkpoint.settings.seconds
        due = figures.new_tensor([waited or step + 1 == len(self.batches)])
        return accelerator.reduce(torch.cat([figures.detach(), due]), "sum").tolist()

    def _save(self, step: int) -> None:
        pressure = self.learner.pressure
        if pressure and pressure.shut_steps > 0:
            return  # These gates may be collapsing, so keep the checkpoint from before.
        if self.accelerator.is_main_process:
            self.checkpoint.write(self.learner, self.optimizer, step)
        release_freed_memory()
        self.saved_at = time.monotonic()
