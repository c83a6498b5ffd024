"""Opens an artifact as the kind of model that it holds."""

from __future__ import annotations

import os
from pathlib import Path

from depthc.errors import ArtifactError, BackendError, DepthcError, summary_of
from depthc.runtime.engine import Engine, OnnxRuntimeEngine
from depthc.runtime.language import LanguageModel
from depthc.runtime.manifest import MODEL_FILE, WEIGHTS_FILE, Manifest, is_own_file
from depthc.runtime.model import CompiledModel
from depthc.runtime.plan import route_width
from depthc.runtime.signature import ROUTE_OUTPUT
from depthc.runtime.staged.dispatcher import Dispatcher
from depthc.runtime.staged.onnxruntime import OnnxRuntimeStages
from depthc.runtime.staged.schedule import SCHEDULE_FILE, Schedule, Stages
from depthc.runtime.staged.tensorrt import TensorRtStages
from depthc.runtime.tasks import Classifier, task_named

ENGINES = ("tensorrt", "onnxruntime")


def load(
    path: str | os.PathLike[str],
    *,
    threads: int | None = None,
    engine: str | None = None,
    lowering: str = "staged",
) -> CompiledModel:
    """Open an artifact. This needs no torch, and runs no code from the folder.

    Args:
        engine: "onnxruntime" runs an artifact for TensorRT on the CPU.
        lowering: For such an artifact, "single" sends one row through one engine with If and Loop.
    """
    folder = Path(path).resolve()
    manifest = Manifest.read(Path(path))
    manifest.check_files(Path(path))
    try:
        opened = _open(folder, manifest, threads, engine, lowering)
        return model_class(manifest)(manifest, opened, folder)
    except DepthcError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ArtifactError(f"The artifact {path} is damaged ({summary_of(error)}).") from error


def _open(
    folder: Path, manifest: Manifest, threads: int | None, engine: str | None, lowering: str
) -> Engine:
    is_staged = SCHEDULE_FILE in manifest.files
    if engine not in (None, *ENGINES[not is_staged :]) or not (is_staged or lowering == "staged"):
        raise BackendError(
            f"An artifact for {manifest.target} cannot take the engine {engine!r} with the "
            f"lowering {lowering!r}. The engines are {' and '.join(ENGINES)}; only the targets "
            "tensorrt and jetson-xavier-nx have both, and a choice of lowering."
        )
    if not is_staged:
        _check_listed(folder, manifest, [MODEL_FILE])
        return _matching(manifest, OnnxRuntimeEngine(folder / MODEL_FILE, threads))
    schedule = Schedule.read(folder)
    _check_listed(folder, manifest, [WEIGHTS_FILE, *(stage.file for stage in schedule.stages)])
    if lowering == "single" and schedule.single is None:
        raise BackendError("This artifact has no single graph. Use the lowering 'staged'.")
    stages: Stages
    try:
        stages = (
            OnnxRuntimeStages(folder, schedule, threads)
            if engine == "onnxruntime"
            else TensorRtStages(folder, schedule)
        )
    except BackendError as error:
        raise BackendError(
            f"{error} To run this artifact on the CPU, pass engine='onnxruntime' "
            "(--engine onnxruntime)."
        ) from error
    return Dispatcher(stages, schedule, manifest.signature, lowering)


def _check_listed(folder: Path, manifest: Manifest, names: list[str]) -> None:
    """An engine follows any name of a weight file within the folder, so none may be a link out."""
    if not set(names) <= manifest.files.keys():
        raise ValueError("it needs a file that its manifest does not list")
    for path in folder.rglob("*"):
        is_own_file(path)


def _matching(manifest: Manifest, engine: OnnxRuntimeEngine) -> Engine:
    shapes = {output.name: output.shape for output in engine.session.get_outputs()}
    takes = {given.name for given in engine.session.get_inputs()}
    if not takes.issuperset(spec.name for spec in manifest.signature.inputs):
        raise ValueError("its inputs are not its graph's")
    task, outputs = task_named(manifest.task), manifest.signature.outputs
    columns = shapes.get(ROUTE_OUTPUT, [0])[-1]
    if not set(outputs) <= shapes.keys() or columns != route_width(manifest.plan):
        raise ValueError("its manifest and its graph do not match")
    if isinstance(task, Classifier) and shapes[outputs[0]][1:] != [len(task.labels)]:
        raise ValueError("its labels are not its graph's")
    return engine


def model_class(manifest: Manifest) -> type[CompiledModel]:
    return CompiledModel if manifest.language is None else LanguageModel
