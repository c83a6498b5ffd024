"""Gathers a build, its policy, the model's files and the report into an artifact."""

from __future__ import annotations

import shutil
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from depthc.backends.target import Build
from depthc.evaluation.report import write_report
from depthc.policies.policy import Policy
from depthc.runtime.folders import copy_artifact
from depthc.runtime.images import ImageEncoder
from depthc.runtime.loader import model_class
from depthc.runtime.manifest import POLICY_FILE, TOKENIZER_FILE, Manifest, Source
from depthc.runtime.model import CompiledModel
from depthc.runtime.text import TextEncoder
from depthc.sources import SourceModel


def package(
    build: Build, policy: Policy, source: SourceModel, findings: dict[str, Any]
) -> CompiledModel:
    program, folder = build.program, build.scratch.path
    encoder, task = source.encoder(program), source.task(program)
    manifest = Manifest(
        source=Source(
            source.name, source.fingerprint, program.origin.stack, program.origin.block_count
        ),
        target=build.target.name,
        precision=build.target.precision,
        signature=program.signature,
        plan=build.target.plan(program),
        program=str(program),
        task={"kind": type(task).__name__, **asdict(task)} if task else None,
        text=encoder.settings if isinstance(encoder, TextEncoder) else None,
        image=encoder.settings if isinstance(encoder, ImageEncoder) else None,
        language=source.language(program),
        question=source.question,
        sweeps=program.sweeps,
    )
    source.save_description(folder)
    if isinstance(encoder, TextEncoder):
        (folder / TOKENIZER_FILE).write_text(encoder.tokenizer_json, encoding="utf-8")
    Policy(*policy.rules, fingerprint=source.fingerprint, curve=policy.curve).save(
        folder / POLICY_FILE
    )
    write_report(folder, manifest, findings)
    manifest = manifest.write(folder)

    # Holding `build` keeps its temporary folder alive for as long as the model.
    def write(destination: Path) -> None:
        copy_artifact(manifest, build.scratch.path, destination)
        if build.target.name == "torch":
            _add_onnx_model(build, manifest, destination)

    return model_class(manifest)(manifest, build.engine, folder, program=program, write=write)


def _add_onnx_model(build: Build, manifest: Manifest, folder: Path) -> None:
    """An artifact opens without torch, so a model compiled for torch is lowered when saved."""
    name = "tensorrt" if build.target.is_staged else "onnxruntime"
    lowered = replace(build.target, name=name, device="cpu", engine="onnxruntime").build(
        build.program
    )
    for file in lowered.scratch.path.iterdir():
        shutil.copyfile(file, folder / file.name)
    plan = lowered.target.plan(build.program)
    replace(manifest, target=lowered.target.name, plan=plan).write(folder)
