"""The manifest: what an artifact holds, how to call it, and checksums of it all."""

from __future__ import annotations

import json
import os
import zlib
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from depthc.errors import ArtifactError, summary_of
from depthc.runtime.plan import Step
from depthc.runtime.signature import Signature
from depthc.runtime.typed import from_json

FORMAT = 6

MANIFEST_FILE = "manifest.json"
MODEL_FILE = "model.onnx"
WEIGHTS_FILE = "model.onnx.data"
CONFIG_FILE = "config.json"
POLICY_FILE = "policy.safetensors"
TOKENIZER_FILE = "tokenizer.json"
REPORT_FILE = "report.json"

_FORMAT_KEY = "depthc_format"
_REMEDY = "Copy or compile the artifact again."


@dataclass(frozen=True)
class Question:
    """What made a classifier of a language model."""

    prompt: str
    choices: list[str]


@dataclass(frozen=True)
class Source:
    """The model that an artifact was compiled from."""

    name: str | None  # A hub name or a folder, where it has one.
    fingerprint: str
    stack: str
    block_count: int


@dataclass(frozen=True)
class TextSettings:
    max_length: int | None
    pad_id: int
    cut_side: str  # The end from which an overlong text is cut: "left" or "right".
    template: str | None = None  # A prompt that each text is put into.

    def __post_init__(self) -> None:
        if self.cut_side not in ("left", "right") or (self.max_length or 1) < 1:
            raise ValueError("its settings for text are out of range")


@dataclass(frozen=True)
class ImageSettings:
    """Sizes are a width and a height."""

    size: list[int] | None  # None keeps the image's shape, with these two limits on its sides.
    shortest: int
    longest: int | None
    resample: int  # Pillow's number for the filter.
    crop: list[int] | None
    rescale: float
    mean: list[float]
    std: list[float]
    blue_first: bool
    tokens: int  # In the model's stream, for an image of the example's size.


@dataclass(frozen=True)
class Language:
    """What a model that generates needs besides its graph."""

    vocabulary: int
    defaults: dict[str, Any]  # From its generation_config.
    routes_by_prompt: bool  # Whether some gate decides once, from the prompt.
    chat_template: str | None
    special_tokens: dict[str, str]


@dataclass(frozen=True)
class Manifest:
    source: Source
    target: str
    precision: str
    signature: Signature
    plan: list[Step]
    program: str  # The printed IR.
    task: dict[str, Any] | None = None  # The "kind" of one of runtime.tasks, and its fields.
    text: TextSettings | None = None
    image: ImageSettings | None = None
    language: Language | None = None
    question: Question | None = None
    sweeps: int | None = None  # Where the path is an input, how many rising runs it may have.
    files: dict[str, int] = field(default_factory=dict)  # The CRC-32 of every other file.

    @property
    def identity(self) -> str:
        """Stands for the graphs and the weights, so that a benchmark can name what it timed."""
        graphs = {name: checksum for name, checksum in self.files.items() if ".onnx" in name}
        return f"{_content_checksum(graphs):08x}"

    def write(self, folder: Path) -> Manifest:
        """Write the manifest last: it gains a list of the files that are in the folder."""
        paths = sorted(path for path in folder.iterdir() if path.name != MANIFEST_FILE)
        complete = replace(self, files={path.name: _checksum(path) for path in paths})
        content = asdict(complete)
        document = {_FORMAT_KEY: FORMAT, **content, "checksum": _content_checksum(content)}
        (folder / MANIFEST_FILE).write_text(json.dumps(document, indent=1), encoding="utf-8")
        return complete

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        path = folder / MANIFEST_FILE
        if not is_own_file(path):
            problem = f"it has no {MANIFEST_FILE}" if folder.is_dir() else "there is no such folder"
            raise ArtifactError(f"{folder} is not a depthc artifact: {problem}.")
        try:
            content = json.loads(path.read_bytes())
            version = content.pop(_FORMAT_KEY)
            if version > FORMAT:
                raise ArtifactError(
                    f"{folder} has artifact format {version}; this depthc reads up to {FORMAT}. "
                    "Upgrade depthc."
                )
            if content.pop("checksum") != _content_checksum(content):
                raise ValueError("its checksum does not match")
            return from_json(cls, content if version >= 5 else _with_task(content))
        except ArtifactError:
            raise
        except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise ArtifactError(f"{path} is damaged ({summary_of(error)}). {_REMEDY}") from error

    def check_files(self, folder: Path) -> None:
        """Nothing is read but files that are listed, and lie in the folder itself."""
        needed = [REPORT_FILE, *[TOKENIZER_FILE] * (self.text is not None)]
        for name in [*needed, *self.files]:
            path = folder / name
            if name not in self.files or path.name != name or not is_own_file(path):
                raise ArtifactError(f"The artifact {folder} is missing {name}. {_REMEDY}")
        for name, checksum in self.files.items():
            if _checksum(path := folder / name) != checksum:
                raise ArtifactError(f"{path} is damaged: its checksum does not match. {_REMEDY}")


def is_own_file(path: Path) -> bool:
    if os.path.islink(path) and path.resolve().parent != path.parent.resolve():
        raise ArtifactError(
            f"{path} is a link to a file outside the artifact. If you trust it, copy the artifact "
            "with its links followed, as cp -rL does."
        )
    return os.path.isfile(path)


def _with_task(content: dict[str, Any]) -> dict[str, Any]:
    """Formats 1 to 4 knew two tasks, each under a key of its own."""
    classifier, regression = content.pop("classifier"), content.pop("regression", False)
    task = (
        {"kind": "Regressor"} if regression else classifier and {"kind": "Classifier", **classifier}
    )
    return {**content, "task": task}


def _content_checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
