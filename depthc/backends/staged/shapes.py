"""The sizes that engines are built for."""

from __future__ import annotations

from dataclasses import dataclass, replace

from depthc.compiler import ops
from depthc.compiler.program import Program
from depthc.errors import BackendError
from depthc.progress import say
from depthc.runtime.staged.schedule import Schedule
from depthc.settings import Checks

_MOST_ROWS, _MOST_SEQUENCES = 32, 8
_USUAL_LENGTH, _LONGEST = 128, 1024
_LIMIT = 1 << 20


@dataclass(frozen=True)
class Shapes:
    """An engine takes any size up to the most, and is tuned for the usual one.

    Args:
        max_batch: By default 32, or 8 for a language model. A larger batch runs in parts.
        max_length: By default the model's own limit, up to 1,024. It becomes the model's limit.
        batch, length: The usual ones.
    """

    max_batch: int | None = None
    max_length: int | None = None
    batch: int = 1
    length: int = _USUAL_LENGTH

    def __post_init__(self) -> None:
        checks = Checks(vars(self), BackendError)
        for name in vars(self):
            checks.number(name, 1, _LIMIT, whole=True, optional=name.startswith("max"))

    @classmethod
    def of(cls, schedule: Schedule) -> Shapes:
        """Those that an artifact was compiled for."""
        (_, batch, rows), sizes = schedule.sizes["batch"], schedule.sizes
        _, length, longest = sizes.get("length", [1, _USUAL_LENGTH, _LONGEST])
        return cls(rows, longest, batch, sizes["past"][1] if schedule.slots else length)

    def batches(self, program: Program) -> list[int]:
        """The least, the usual and the most."""
        most = self.max_batch or max(
            self.batch, _MOST_SEQUENCES if program.origin.generates else _MOST_ROWS
        )
        return [1, min(self.batch, most), most]

    def limit(self, captured: Program) -> Program:
        """With the most length in its signature, where every check of an input will find it."""
        signature, own = captured.signature, captured.signature.max_length
        most = min(self.max_length or _LONGEST, own or _LIMIT)
        if signature.length_input and self.max_length is None and most != own:
            say(f"Engines will take {most:,} tokens at most. max_length sets that.")
        inputs = [
            replace(
                spec,
                axes=[
                    replace(a, high=min(most, a.high or most)) if a.name else a for a in spec.axes
                ],
            )
            for spec in signature.inputs
        ]
        for spec in inputs:
            for axis, size in zip(
                spec.axes, captured.origin.example[spec.name].shape[1:], strict=True
            ):
                if size > (axis.high or size):
                    raise BackendError(
                        f"max_length is {most}, and the example input has {size} tokens."
                    )
        embed = ops.Embed(
            captured.embed.piece, captured.embed.row_axes, replace(signature, inputs=inputs)
        )
        return Program(captured.origin, embed, captured.body, captured.head)
