"""A run's whole state in one safetensors file, so that a killed run can go on."""

from __future__ import annotations

import contextlib
import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path

import platformdirs
import safetensors.torch
import torch
from torch import Tensor, nn

from depthc.errors import TrainingError, summary_of

FORMAT = 1

Saved = dict[str, Tensor]


@dataclass(frozen=True)
class Checkpoints:
    """Where a run saves its state, and how often.

    Args:
        folder: By default the user's cache, from which a finished run's file is removed.
        seconds: The time between saves.
        resume: A file to start from, whatever settings wrote it.
    """

    folder: str | os.PathLike[str] | None = None
    seconds: float = 120
    resume: str | os.PathLike[str] | None = None
    _files: list[Path] = field(default_factory=list, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not (isinstance(self.seconds, int | float) and self.seconds >= 0):
            raise TrainingError(f"Checkpoints need seconds from 0; found {self.seconds!r}.")
        if self.resume is not None and not os.path.isfile(self.resume):
            raise TrainingError(f"There is no checkpoint file at {self.resume}.")

    def of_run(self, *identity: object) -> Checkpoint:
        """The file is named after all that defines the run, so no other run can pick it up."""
        folder = Path(self.folder or platformdirs.user_cache_path("depthc") / "checkpoints")
        name = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
        self._files.append(folder / f"checkpoint-{name}.safetensors")
        return Checkpoint(self._files[-1], self)

    def finish(self) -> None:
        """For when the result is safe. A folder that the user chose is theirs to clear."""
        if self.folder is None:
            self.remove()

    def remove(self) -> None:
        """Delete the files of the runs that used this object, and no other run's."""
        for file in self._files:
            file.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                file.parent.rmdir()


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    settings: Checkpoints

    @property
    def latest(self) -> Path | None:
        resume = self.settings.resume
        return self.path if self.path.is_file() else Path(resume) if resume else None

    def check_writable(self) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._staged.touch()
            self._staged.unlink()
        except OSError as error:
            raise self._unwritable(error) from error

    def write(self, model: nn.Module, optimizer: torch.optim.Optimizer, step: int) -> None:
        saved = _changing(model) | {"step": torch.tensor(step)}
        for name, weight in model.named_parameters():
            saved |= {f"{key}:{name}": t for key, t in optimizer.state.get(weight, {}).items()}
        self.save(saved)

    def save(self, saved: Saved) -> None:
        saved = saved | {"format": torch.tensor(FORMAT)}
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            safetensors.torch.save_file({k: t.contiguous() for k, t in saved.items()}, self._staged)
            with self._staged.open("rb+") as file:
                os.fsync(file.fileno())
            self._staged.replace(self.path)
        except (OSError, safetensors.SafetensorError) as error:
            self._staged.unlink(missing_ok=True)
            raise self._unwritable(error) from error

    def read(self) -> Saved | None:
        if self.latest is None:
            return None
        try:
            saved = safetensors.torch.load_file(self.latest)
            version = int(saved["format"])
        except (OSError, KeyError, safetensors.SafetensorError) as error:
            raise TrainingError(
                f"{self.latest} is damaged, or is no checkpoint ({summary_of(error)}). Remove it "
                "to start again."
            ) from error
        if version > FORMAT:
            raise TrainingError(
                f"{self.latest} has checkpoint format {version}; this depthc reads up to "
                f"{FORMAT}. Upgrade depthc."
            )
        return saved

    @torch.no_grad()
    def restore(self, saved: Saved, model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
        """Gives the step to go on from."""
        for name, tensor in _changing(model).items():
            if name not in saved or saved[name].shape != tensor.shape:
                raise TrainingError(
                    f"{self.latest} is from another model, method or backbone: it has no {name} "
                    f"of shape {list(tensor.shape)}."
                )
            tensor.copy_(saved[name])
        weights = dict(model.named_parameters())
        for entry, tensor in saved.items():
            key, _, name = entry.partition(":")
            if name in weights:
                optimizer.state[weights[name]][key] = tensor.to(weights[name].device, copy=True)
        return int(saved["step"])

    @property
    def _staged(self) -> Path:
        return self.path.with_suffix(".partial")

    def _unwritable(self, error: Exception) -> TrainingError:
        return TrainingError(
            f"Cannot write a checkpoint in {self.path.parent} ({summary_of(error)}). Free some "
            "space, or choose another folder for checkpoints."
        )


def _changing(model: nn.Module) -> Saved:
    weights = {name: w.detach() for name, w in model.named_parameters() if w.requires_grad}
    return weights | dict(model.named_buffers())
