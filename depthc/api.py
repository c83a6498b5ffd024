"""`compile`, `train`, `search`, `export`, and the dense baseline to measure against."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from depthc.backends.staged.shapes import Shapes
from depthc.backends.target import Target
from depthc.errors import ArtifactError, CaptureError, PolicyError, SearchError, TrainingError
from depthc.evaluation.data import Columns, read_examples
from depthc.exporting import check_exportable, export_chain
from depthc.fitting.budget import Budget
from depthc.fitting.fit import fit
from depthc.fitting.language.budget import fit_language
from depthc.fitting.language.training import LanguageTraining
from depthc.fitting.presets import METHODS
from depthc.fitting.recipe import Recipe
from depthc.fitting.subject import Subject
from depthc.fitting.train import Training
from depthc.packaging import package
from depthc.passes.pipeline import apply_policy
from depthc.policies.policy import Policy
from depthc.progress import working
from depthc.prompted import Prompted
from depthc.runtime.model import CompiledModel
from depthc.runtime.staged.dispatcher import Dispatcher
from depthc.searching.journal import check_folder
from depthc.searching.reading import read_problem
from depthc.searching.result import SearchResult
from depthc.searching.search import Division, run_search
from depthc.searching.settings import Settings
from depthc.settings import Checks
from depthc.sources import Model, SourceModel, Trusted
from depthc.training.checkpoint import Checkpoints


@torch.inference_mode(False)  # Fitting needs gradients, whatever mode the caller is in.
def compile(
    model: Model,
    policy: Any,
    *,
    example_inputs: Mapping[str, Any] | None = None,
    processor: Any = None,
    target: str = "onnxruntime",
    precision: str = "fp32",
    stack: str | None = None,
    threads: int | None = None,
    shapes: Shapes | None = None,
    device: str | torch.device = "cpu",
) -> CompiledModel:
    """Compile a model to spend depth as the policy says. The model is left as it was.

    Args:
        model: An nn.Module, a hub name or a folder.
        policy: A Budget, which fits a policy to data. Or a Policy, one of its rules, a list of
            rules, a chain's text or a policy file. None keeps every block.
        example_inputs: A dict of tensors, batch first. Made for you for a transformers model.
        processor: Its tokenizer or image processor, so that the artifact takes text or images.
        target: "onnxruntime", "tensorrt", "jetson-xavier-nx" or "torch".
        precision: "fp32"; "int8" but on torch; "fp16" on a GPU; "int4" for a language model on
            ONNX Runtime.
        stack: The paths of the lists of blocks to use, with commas between; by default, all.
        threads: For ONNX Runtime; by default, one for each core.
        shapes: On a GPU, the sizes to build engines for.
        device: For torch: "cpu" runs the interpreter, and "cuda" runs stages as CUDA graphs.
    """
    wanted = Target(target, precision, threads, shapes, str(device))
    budget = policy if isinstance(policy, Budget) else None
    if budget and budget.costs and not wanted.is_staged:
        raise PolicyError(f"Costs are for a GPU's targets; the target {target} is timed here.")
    given = budget.earlier if budget else Policy.of(policy)
    source = SourceModel.of(model, processor, reads_data=budget is not None)
    _check_made_for(given, source)
    if budget and not source.is_causal:
        budget.check_labels()
    with working("Capturing the model"):
        program = wanted.admit(source.capture(example_inputs, stack))
    if budget:
        fitter = fit_language if program.origin.generates else fit
        fitted = fitter(budget, Subject.of(source, program, "Budget", budget.data[0].input), wanted)
        fast = package(fitted.build, fitted.policy, source, {"budget": fitted.findings})
        budget.checkpoints.finish()
        return fast
    with working("Compiling"):
        return package(wanted.build(apply_policy(program, given)), given, source, {})


@torch.inference_mode(False)
def train(
    model: Model,
    data: Any,
    *,
    policy: Any = None,
    holdout: Any = None,
    processor: Any = None,
    target: str = "onnxruntime",
    precision: str = "fp32",
    stack: str | None = None,
    threads: int | None = None,
    shapes: Shapes | None = None,
    checkpoints: Checkpoints | None = None,
    text_columns: str | Sequence[str] = (),
    label_column: str | None = None,
    label_map: Mapping[Any, Any] | None = None,
    **settings: Any,
) -> CompiledModel:
    """Train gates, and a copy of the model with them, and compile the result.

    Args:
        model: An nn.Module, a hub name or a folder.
        data: Rows as Budget takes them. Without labels, the model's own answers are learned.
        policy: Your own rules to train, in place of a method's.
        holdout: The rows to measure on; by default a tenth of `data`.
        checkpoints: Where the run saves its state. The same call resumes from it.
        settings: method, flops, penalty, backbone, epochs, batch_size, learning_rate,
            gate_learning_rate, warmup, pooling, gate_width, soft_gates, window and seed.

    The other arguments are as for `compile` and `Budget`.
    """
    wanted = Target(target, precision, threads, shapes)
    Checks(vars(Recipe.of(settings)), TrainingError).choice("method", list(METHODS))
    if policy is not None and "method" in settings:
        raise TrainingError("Give a method, or a policy of your own to train, not both.")
    given = None if policy is None else Policy.of(policy)
    columns = Columns(text_columns, label_column, label_map)
    examples = read_examples(data, columns)
    held_out = None if holdout is None else read_examples(holdout, columns, "holdout")
    source = SourceModel.of(model, processor, reads_data=True)
    with working("Capturing the model"):
        subject = Subject.of(
            source, wanted.admit(source.capture(None, stack)), "train", examples[0].input
        )
    checkpoints = checkpoints or Checkpoints()
    kind = LanguageTraining if subject.captured.origin.generates else Training
    fitted = kind.of(subject, examples, held_out, settings, given, checkpoints).run(wanted)
    fast = package(fitted.build, fitted.policy, source, {"training": fitted.findings})
    checkpoints.finish()
    return fast


@torch.inference_mode(False)
def search(
    model: Model,
    data: Any,
    *,
    output: str | os.PathLike[str] | None = None,
    holdout: Any = None,
    task: str | None = None,
    limit: int | None = None,
    processor: Any = None,
    precision: str = "fp32",
    stack: str | None = None,
    threads: int | None = None,
    text_columns: str | Sequence[str] = (),
    label_column: str | None = None,
    label_map: Mapping[Any, Any] | None = None,
    **settings: Any,
) -> SearchResult:
    """Search for paths that skip and repeat a frozen model's blocks, and run the controls.

    Args:
        data: Rows as Budget takes them, or a language model's questions.
        output: A folder for the results. The same call resumes from it.
        holdout: The inputs to test on; by default, a third of `data`.
        task: For a language model; by default the data's fields settle it.
        limit: How many inputs to draw, for the search and for the holdout.
        precision, threads: For the routers' artifact.
        settings: method, space, scope, reward, simulations, exploration, length_weight,
            length_penalty, random_child, max_length, seed, controls, routers and memory_mb.
    """
    chosen, target = Settings.of(settings), Target(precision=precision, threads=threads)
    Checks({"limit": limit}, SearchError).number("limit", 1, whole=True, optional=True)
    if folder := None if output is None else Path(output):
        check_folder(folder)
    source = SourceModel.of(model, processor, reads_data=True)
    with working("Capturing the model"):
        subject = Subject.of(source, target.admit(source.capture(None, stack)), "search")
    problem, own = read_problem(
        subject, data, holdout, task, Columns(text_columns, label_column, label_map)
    )
    return run_search(problem, Division.of(problem, own, limit), chosen, target, folder)


def export(
    model: Model,
    policy: Any,
    path: str | os.PathLike[str],
    *,
    processor: Any = None,
    stack: str | None = None,
) -> None:
    """Save a static chain, with any trained weights, as an ordinary transformers checkpoint."""
    given = Policy.of(policy)
    check_exportable(given, Path(path))
    source = SourceModel.of(model, processor, reads_data=True)
    _check_made_for(given, source)
    with working("Saving the chain"):
        export_chain(source, source.capture(None, stack), given, Path(path))


def _check_made_for(policy: Policy, source: SourceModel) -> None:
    if policy.fingerprint not in (None, source.fingerprint):
        raise PolicyError(
            f"The policy was made for another model: it expects weights with the fingerprint "
            f"{policy.fingerprint}, and these have {source.fingerprint}. Fit it again for this "
            "model, or use Policy(*policy.rules) to apply it regardless."
        )


def dense_baselines(
    fast: CompiledModel, threads: int | None, engine: str | None = None, trusted: bool = False
) -> tuple[CompiledModel, CompiledModel]:
    """The source model with every block: in `fast`'s precision, and in fp32."""
    origin = fast.manifest.source
    remedy = "Compile the original with every block, and pass that artifact as --baseline."
    if origin.name is None:
        raise ArtifactError(f"The artifact came from a model that has no name or folder. {remedy}")
    try:
        asked = fast.manifest.question
        name = Trusted(origin.name) if trusted else origin.name
        source = SourceModel.of(Prompted(name, **vars(asked)) if asked else name)
    except CaptureError as error:
        raise ArtifactError(f"{error} {remedy}") from error
    if source.fingerprint != origin.fingerprint:
        raise ArtifactError(
            f"The weights in {origin.name!r} are not those that were compiled. {remedy}"
        )
    is_text = fast.manifest.text is not None and not asked
    example = fast.encoder.feed(fast.encoder.encode(["a short example text"])) if is_text else None
    with working("Building the dense model"):
        target = Target(fast.manifest.target, fast.manifest.precision, threads, engine=engine)
        if isinstance(fast.engine, Dispatcher):
            target = replace(target, shapes=Shapes.of(fast.engine.schedule))
        program = apply_policy(target.admit(source.capture(example, origin.stack)), Policy())
        dense = package(target.build(program), Policy(), source, {})
        if target.precision == "fp32":
            return dense, dense
        return dense, package(Target(threads=threads).build(program), Policy(), source, {})
