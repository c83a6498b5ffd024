"""The compiled model that users hold, whether just compiled or loaded from an artifact."""

from __future__ import annotations

import functools
import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Dict, Iterable, Mapping, Sequence

import numpy as np

from depthc.errors import InputError
from depthc.runtime.engine import Engine
from depthc.runtime.folders import copy_artifact, replacing
from depthc.runtime.images import ImageEncoder
from depthc.runtime.manifest import REPORT_FILE, TOKENIZER_FILE, Manifest
from depthc.runtime.paths import OnPath, read_paths
from depthc.runtime.plan import follow, follow_grid
from depthc.runtime.pretrained import AsPretrained
from depthc.runtime.rows import flatten, regroup
from depthc.runtime.signature import ROUTE_OUTPUT
from depthc.runtime.tasks import task_named
from depthc.runtime.text import TextEncoder


class Output(Dict[str, Any]):
    """A model's outputs, by key, by attribute or by position, as transformers gives them."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"No output {name!r}; the model gives {', '.join(self)}.")
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]


@dataclass(frozen=True)
class Trace:
    """What one call did."""

    paths: list[list[int]]  # For each row, the blocks that ran, in order.
    flops: list[int]  # For each row, gates and heads included.
    outputs: Output
    depths: list[list[int]] | None  # Where gates decide for tokens: the blocks that each took.


class CompiledModel(AsPretrained):
    """Called like the model that it came from: numpy in and out, or torch in and out."""

    def __init__(
        self,
        manifest: Manifest,
        engine: Engine,
        folder: Path,
        *,
        program: object | None = None,
        write: Callable[[Path], None] | None = None,
    ) -> None:
        self.manifest = manifest
        self.engine = engine
        self.folder = folder
        self.program: Any = program or manifest.program  # A loaded model has its text only.
        self.task = task_named(manifest.task)
        self.report = json.loads((folder / REPORT_FILE).read_bytes())
        self._write = write or functools.partial(copy_artifact, manifest, folder)

    def __call__(self, *args: Any, path: Any = None, **inputs: Any) -> Any:
        inputs = self._by_name(args, inputs)
        outputs = self._like(inputs, self._on(path).run(self._feed(inputs)))
        if self.manifest.signature.returns == "mapping":
            # A pipeline keeps the attributes of its own class of output only.
            theirs = getattr(sys.modules.get("transformers.utils.generic"), "ModelOutput", None)
            return theirs(outputs) if theirs and hasattr(outputs[0], "detach") else outputs
        return outputs[0] if self.manifest.signature.returns == "tensor" else outputs[:]

    def trace(self, *args: Any, path: Any = None, **inputs: Any) -> Trace:
        """Call the model, and tell which blocks ran for each row and what they cost."""
        inputs = self._by_name(args, inputs)
        feed = self._feed(inputs)
        results = self._on(path).run(feed)
        return self._trace(feed, results, self._like(inputs, results))

    def generate(self, *args: Any, **options: Any) -> Any:
        raise InputError(
            "This model cannot generate: it was not compiled as a causal language model with a "
            "cache. docs/language.md lists what that needs."
        )

    def predict(
        self, inputs: Sequence[Any], batch_size: int = 32, *, path: Any = None
    ) -> list[dict[str, Any]]:
        """For each text, pair or image: its task's answer, such as "label", and its "path"."""
        inputs = list(inputs) if _is_several(inputs) else [inputs]
        if not inputs:
            return []
        task, engine = self.task.suited(inputs[0]), self._on(path, per_row=False)
        rows = task.encode(self.encoder, inputs)
        parts, found = flatten(rows), {}
        for batch in self.encoder.batches(parts, batch_size):
            feed = self.encoder.feed([parts[index] for index in batch])
            results = engine.run(feed)
            trace = self._trace(feed, results, Output())
            for place, index in enumerate(batch):
                outputs = self.manifest.signature.of_row(results, place, parts[index].length)
                deep = trace.depths and trace.depths[place]
                found[index] = task.read(outputs, parts[index]), trace.paths[place], deep
        answers = []
        for row, own in zip(rows, regroup(rows, map(found.get, range(len(parts))))):
            readings, paths, depths = zip(*own)
            more = {"depths": depths[0] if len(own) == 1 else None, "truncated": row.truncated}
            answer = {**task.describe(readings), "path": max(paths, key=len)}
            answers.append({**answer, **{name: item for name, item in more.items() if item}})
        return answers

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the artifact, in one step. Only another artifact is ever replaced."""
        with replacing(Path(path)) as staged:
            self._write(staged)

    @functools.cached_property
    def encoder(self) -> Any:
        """A TextEncoder or an ImageEncoder."""
        if self.manifest.image is not None:
            return ImageEncoder(self.manifest.image, self.manifest.signature)
        if self.manifest.text is None:
            raise InputError(
                "This model was compiled without a tokenizer or an image processor, so it takes "
                "tensors only. To give it text or images, compile it with processor=."
            )
        tokenizer = (self.folder / TOKENIZER_FILE).read_text(encoding="utf-8")
        return TextEncoder(tokenizer, self.manifest.text, self.manifest.signature)

    def _on(self, path: Any, per_row: bool = True) -> Any:
        """The engine, for the caller's path if there is one."""
        if path is None:
            return self.engine
        return OnPath(self.engine, read_paths(self.manifest, path, per_row=per_row))

    def _feed(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        return self.manifest.signature.prepare(inputs)

    def _trace(self, feed: Mapping[str, Any], results: Mapping[str, Any], outputs: Output) -> Trace:
        tokens, positions = self.manifest.signature.lengths(feed)
        plan, route = self.manifest.plan, results.get(ROUTE_OUTPUT)
        if route is None or route.ndim == 2:
            return Trace(*follow(plan, route, tokens, positions), outputs, None)
        real = self.manifest.signature.real(feed)
        real = np.ones(route.shape[:2], bool) if real is None else real
        paths, flops, depths = follow_grid(plan, route, real, positions)
        return Trace(paths, flops, outputs, [row[own].tolist() for row, own in zip(depths, real)])

    def _by_name(self, args: Sequence[Any], inputs: dict[str, Any]) -> dict[str, Any]:
        names = self.manifest.signature.positional[: len(args)]
        if inputs.get("return_dict"):  # It always does, if its model did.
            del inputs["return_dict"]
        if len(names) < len(args) or not inputs.keys().isdisjoint(names):
            raise InputError(f"By position the model takes {names}; name the other inputs.")
        return {**dict(zip(names, args)), **inputs}

    def _like(self, inputs: Mapping[str, Any], results: Mapping[str, np.ndarray]) -> Output:
        convert = converter(inputs.values())
        return Output((name, convert(results[name])) for name in self.manifest.signature.outputs)


def _is_several(inputs: Any) -> bool:
    is_one_image = getattr(inputs, "ndim", 0) in (2, 3) and inputs.dtype == np.uint8
    return isinstance(inputs, Iterable) and not (isinstance(inputs, (str, bytes)) or is_one_image)


def converter(given: Iterable[Any]) -> Callable[[np.ndarray], Any]:
    """A caller who passes torch tensors gets them back, on their device, and has torch imported."""
    device = next((item.device for item in given if hasattr(item, "detach")), None)
    return (
        np.asarray
        if device is None
        else functools.partial(sys.modules["torch"].as_tensor, device=device)
    )
