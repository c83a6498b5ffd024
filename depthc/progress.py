"""Progress bars for long work. They go to standard error, so that results can be piped."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn


def track[T](items: Collection[T], description: str) -> Iterator[T]:
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn())
    # Redrawing from this thread, between items, keeps the bar out of anything being timed.
    with Progress(
        *columns, console=Console(stderr=True), auto_refresh=False, redirect_stdout=False
    ) as progress:
        task = progress.add_task(f"{description:<26}", total=len(items))
        for item in items:
            yield item
            progress.update(task, advance=1, refresh=True)


def working(description: str) -> AbstractContextManager[object]:
    """A spinner, on a terminal, for a step of unknown length."""
    return Console(stderr=True).status(description)


def say(message: str) -> None:
    print(message, file=sys.stderr)
