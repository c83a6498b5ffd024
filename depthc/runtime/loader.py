"""Opens an artifact as the kind of model that it holds."""

from __future__ import annotations

import os
from pathlib import Path

from depthc.runtime.engine import OnnxRuntimeEngine
from depthc.runtime.language import LanguageModel
from depthc.runtime.manifest import MODEL_FILE, Manifest
from depthc.runtime.model import CompiledModel


def load(path: str | os.PathLike[str], *, threads: int | None = None) -> CompiledModel:
    """Open an artifact. This needs no torch, and runs no code from the folder."""
    folder = Path(path)
    manifest = Manifest.read(folder)
    manifest.check_files(folder)
    engine = OnnxRuntimeEngine(folder / MODEL_FILE, threads)
    return model_class(manifest)(manifest, engine, folder.resolve())


def model_class(manifest: Manifest) -> type[CompiledModel]:
    return CompiledModel if manifest.language is None else LanguageModel
