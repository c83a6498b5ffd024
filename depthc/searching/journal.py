"""Shares work among processes, and keeps each finished part so that a killed search can go on.

Only the first process touches the disk, so machines need not share one.
"""

from __future__ import annotations

import contextlib
import json
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object

from depthc.errors import SearchError, summary_of

FILE = "journal.sqlite"
FORMAT = 1

_IDENTITY = "identity"


class Journal:
    def __init__(self, folder: Path | None, identity: Mapping[str, Any]) -> None:
        self.folder = folder
        self.processes = PartialState(cpu=not torch.cuda.is_available())
        self._done: dict[str, str] = self.on_first(lambda: self._open(identity))
        self.resumed = len(self._done) > 1

    def map[T](self, name: str, parts: Sequence[T], work: Callable[[T], Any]) -> list[Any]:
        """`work` gives what JSON holds. In a run from the start, a part always has one process."""
        keys = [f"{name} {number}" for number in range(len(parts))]
        due = [number for number, key in enumerate(keys) if key not in self._done]
        count = self.processes.num_processes
        for start in range(0, len(due), count):
            mine = due[start : start + count][self.processes.process_index :][:1]
            found = gather_object([(keys[n], json.dumps(work(parts[n]))) for n in mine])
            self._done.update(found)
            self.on_first(lambda: self._store(found))  # noqa: B023
        return [json.loads(self._done[key]) for key in keys]

    def on_first[T](self, work: Callable[[], T]) -> T:
        """Every process gets the first one's result, or its error."""
        outcome: list[Any] = [None]
        if self.processes.is_main_process:
            try:
                outcome = [work()]
            except SearchError as error:
                outcome = [error]
        if isinstance(result := broadcast_object_list(outcome)[0], SearchError):
            raise result
        return result

    def _open(self, identity: Mapping[str, Any]) -> dict[str, str]:
        wanted = {"format": FORMAT, **identity}
        with self._database() as database:
            database.execute("create table if not exists work (key primary key, value)")
            database.execute("insert or ignore into work values (?, ?)", _entry(wanted))
            done = dict(database.execute("select key, value from work"))
        found = json.loads(done[_IDENTITY])
        if changed := [name for name in wanted if found.get(name) != wanted[name]]:
            differences = (f"{name} {found.get(name)!r}, not {wanted[name]!r}" for name in changed)
            raise SearchError(
                f"{self.folder} holds a search with {'; '.join(differences)}. Its work is kept: "
                "repeat that command to go on, or choose another folder."
            )
        return done

    def _store(self, entries: Sequence[tuple[str, str]]) -> None:
        if self.folder is not None:
            with self._database() as database:
                database.executemany("insert or replace into work values (?, ?)", entries)

    @contextlib.contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        try:
            if self.folder is not None:
                self.folder.mkdir(parents=True, exist_ok=True)
            place = self.folder / FILE if self.folder else ":memory:"
            with contextlib.closing(sqlite3.connect(place)) as database, database:
                yield database
        except (OSError, sqlite3.Error) as error:
            raise SearchError(
                f"Cannot use {FILE} in {self.folder} ({summary_of(error)}). Free some space and "
                "repeat the command, or choose another folder."
            ) from error


def check_folder(folder: Path) -> None:
    if (
        folder.exists()
        and not (folder / FILE).exists()
        and (folder.is_file() or any(folder.iterdir()))
    ):
        raise SearchError(f"Will not write to {folder}: it is neither empty nor a search's folder.")


def _entry(identity: Mapping[str, Any]) -> tuple[str, str]:
    return _IDENTITY, json.dumps(identity)
