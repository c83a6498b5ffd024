"""Saves a static chain as an ordinary transformers checkpoint."""

from __future__ import annotations

import copy
import itertools
from pathlib import Path
from typing import Any

import torch
from torch import nn

from depthc.compiler.program import Program
from depthc.errors import PolicyError, summary_of
from depthc.passes.pipeline import place_rules
from depthc.passes.placing import check_one_stack
from depthc.policies.policy import Policy
from depthc.policies.rules import Chain, Weights
from depthc.runtime.folders import check_unused, new_folder
from depthc.sources import SourceModel


def check_exportable(policy: Policy, path: Path) -> None:
    for rule in policy.rules:
        if not isinstance(rule, Chain | Weights):
            raise PolicyError(
                f"transformers runs every block for every row, so it cannot hold a "
                f"{type(rule).__name__}. Export a Chain, with or without Weights."
            )
    check_unused(path)


def export_chain(source: SourceModel, captured: Program, policy: Policy, path: Path) -> None:
    """The checkpoint is loaded again, and kept only if it answers as the chain does."""
    if not hasattr(source.module, "save_pretrained"):
        raise PolicyError("Only a transformers model can be saved as a transformers checkpoint.")
    check_one_stack(captured, "A transformers checkpoint")
    program = place_rules(captured, policy)
    with new_folder(path) as staged:
        _rebuilt(source.module, program, policy).save_pretrained(staged)
        _check_reloaded(type(source.module), staged, program)
        if source.processor is not None:
            source.processor.save_pretrained(staged)


def _rebuilt(model: Any, program: Program, policy: Policy) -> Any:
    tensors = itertools.chain(model.parameters(), model.buffers())
    trained = {n: t for r in policy.rules if isinstance(r, Weights) for n, t in r.tensors.items()}
    swaps = {id(tensor): tensor for tensor in tensors}
    for name, weight in model.named_parameters(remove_duplicate=False):
        if name in trained:
            swaps[id(weight)] = nn.Parameter(trained[name].to(weight))
    rebuilt = copy.deepcopy(model, swaps)
    origin, blocks = program.origin, [block for op in program.body for block in op.blocks]
    stack = rebuilt.get_submodule(origin.stack)
    if not isinstance(stack, nn.ModuleList) or len(stack) != origin.block_count:
        raise PolicyError(f"{origin.stack} is not a list with one module for each block.")
    # A checkpoint has no way to share a repeated block's weights, so each repeat gets a copy.
    layers = [
        copy.deepcopy(stack[b]) if b in blocks[:i] else stack[b] for i, b in enumerate(blocks)
    ]
    rebuilt.set_submodule(origin.stack, nn.ModuleList(layers))
    _keep_in_step(rebuilt.config, blocks, origin.block_count)
    return rebuilt


def _keep_in_step(config: Any, blocks: list[int], count: int) -> None:
    for name, setting in list(vars(config).items()):
        if name == "mlp_only_layers" and setting:  # It lists blocks by their numbers.
            setattr(config, name, [new for new, old in enumerate(blocks) if old in setting])
        elif isinstance(setting, list | tuple) and len(setting) == count and "token" not in name:
            setattr(config, name, [setting[block] for block in blocks])
    config.num_hidden_layers = len(blocks)


@torch.no_grad()
def _check_reloaded(kind: Any, folder: Path, program: Program) -> None:
    example = program.origin.example
    real = example.get("attention_mask", torch.ones(2, 1)).all(dim=1)
    inputs = {name: tensor[real] for name, tensor in example.items()}
    try:
        found = kind.from_pretrained(folder, dtype=torch.float32)(**inputs)[0]
        expected = program(inputs).answers[0]
        torch.testing.assert_close(found, expected, rtol=0, atol=0.02 * float(expected.abs().max()))
    except Exception as error:
        raise PolicyError(
            f"transformers does not give the chain's answers from the checkpoint "
            f"({summary_of(error)}). This model's blocks depend on their place in it."
        ) from error
