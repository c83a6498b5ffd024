"""Writes files and folders so that no failure loses what was there."""

from __future__ import annotations

import contextlib
import ctypes
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any, Callable, ContextManager, Iterator

from depthc.errors import ArtifactError
from depthc.runtime.manifest import MANIFEST_FILE, Manifest

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def check_replaceable(path: Path) -> None:
    """Only an empty folder, or an artifact to which nothing was added, may be replaced."""
    nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
    if not nearest.is_dir():
        raise ArtifactError(f"Cannot save to {path}: {nearest} is a file. Choose another folder.")
    names = {entry.name for entry in path.iterdir()} if path.exists() else set()
    if not names:
        return
    try:
        added = sorted(names - {MANIFEST_FILE, *Manifest.read(path).files})
    except ArtifactError as error:
        raise ArtifactError(
            f"Will not replace {path}: it is not a depthc artifact that this version can read. "
            "Choose another folder, or delete this one."
        ) from error
    if added:
        raise ArtifactError(
            f"Will not replace {path}: it holds files that are not the artifact's "
            f"({', '.join(added[:5])}). Move them, or choose another folder."
        )


@contextlib.contextmanager
def staging(path: Path, put: Callable[[Path, Path], Any] = os.replace) -> Iterator[Path]:
    """Gives a name for a new file or folder, which becomes `path` once complete and on disk."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as work:
        yield (staged := Path(work, "new"))
        for file in filter(Path.is_file, Path(work).rglob("*")):
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
        put(staged, path)


@contextlib.contextmanager
def new_folder(path: Path, put: Callable[[Path, Path], Any] = os.replace) -> Iterator[Path]:
    """By default it takes the place of nothing, or of an empty folder."""
    try:
        with staging(path, put) as staged:
            staged.mkdir()
            yield staged
    except OSError as error:
        raise ArtifactError(f"Cannot save to {path}: {error.strerror or error}.") from error


def check_unused(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise ArtifactError(f"Will not replace {path}. Choose a new or an empty folder.")


def replacing(path: Path) -> ContextManager[Path]:
    """A new folder, which may take an artifact's place."""
    check_replaceable(path)
    return new_folder(path, _put_in_place)


def copy_artifact(manifest: Manifest, source: Path, destination: Path) -> None:
    for name in [*manifest.files, MANIFEST_FILE]:
        shutil.copyfile(source / name, destination / name)
    manifest.check_files(destination)  # The source may have changed since it was loaded.


def _put_in_place(staged: Path, path: Path) -> None:
    check_replaceable(path)  # Again, because writing takes a while.
    if not path.exists():
        staged.rename(path)
    elif not _exchange(staged, path):
        aside = path.rename(staged.with_name("old"))
        try:
            staged.rename(path)
        except BaseException:
            aside.rename(path)
            raise


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system can. Python has no call for it."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    arguments = _AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE
    return swap is not None and swap(*arguments) == 0
