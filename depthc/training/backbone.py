"""A private copy of the model's Program, in which the chosen weights learn."""

from __future__ import annotations

import copy
from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from depthc.compiler.program import Program
from depthc.compiler.weights import map_weights, named_weights
from depthc.errors import TrainingError
from depthc.policies.rules import Weights
from depthc.sources import SourceModel

LORA_RANK = 8

_PRUNED_SHARE = 0.1


class Backbone:
    def __init__(self, captured: Program, learning: Collection[str]) -> None:
        def own(name: str, weight: Tensor) -> Tensor:
            learns = name in learning and weight.is_floating_point()
            copied = nn.Parameter(weight.detach().clone() if learns else weight.detach(), learns)
            if learns and _is_pruned(weight):
                kept = weight != 0  # With no gradient, Adam and its decay leave a zero at zero.
                copied.register_hook(lambda gradient: gradient * kept.to(gradient.device))
            return copied

        self.program = map_weights(captured, own)

    def learned(self, trained: Program) -> list[Weights]:
        """A rule with the weights that `trained`, which was made from `program`, has changed."""
        used = set(trained.parameters())
        weights = named_weights(self.program).items()
        changed = {name: w.detach() for name, w in weights if w.requires_grad and w in used}
        return [Weights(self._as_the_models(changed))] if changed else []

    def _as_the_models(self, changed: dict[str, Tensor]) -> dict[str, Tensor]:
        return changed


class LoraBackbone(Backbone):
    """peft's adapters on every linear layer of the blocks. A classifier's head learns in full."""

    def __init__(self, source: SourceModel, captured: Program) -> None:
        import peft  # It takes a second to import, and most runs do not need it.

        in_blocks = named_weights(*captured.body)
        if prune.is_pruned(source.module) or any(map(_is_pruned, in_blocks.values())):
            raise TrainingError(
                "The model is pruned, and merging LoRA would fill its zeros. Use a 'full' or a "
                "'frozen' backbone, which keep them."
            )
        self.adapted = copy.deepcopy(source.module).to("cpu", torch.float32)
        self.layers = [
            name
            for name, layer in self.adapted.named_modules()
            if f"{name}.weight" in in_blocks
            if isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D"
        ]
        if not self.layers:
            raise TrainingError("LoRA needs linear layers, and the blocks have none. Use 'full'.")
        config = peft.LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules=self.layers)
        peft.inject_adapter_in_model(config, self.adapted)
        origin = captured.origin
        program = replace(source, module=self.adapted).capture(
            None if origin.generates else origin.example, origin.stack
        )
        adapters = {name for name in named_weights(program) if ".lora_" in name}
        head = set() if origin.generates else parameter_names(source, captured.head)
        super().__init__(program, adapters | head)

    def _as_the_models(self, changed: dict[str, Tensor]) -> dict[str, Tensor]:
        """Merged, so that the artifact has the original's shapes and no extra products."""
        self.adapted.load_state_dict(changed, strict=False)
        merged = {name: weight for name, weight in changed.items() if ".lora_" not in name}
        for name in self.layers:
            if any(key.startswith(f"{name}.lora_") for key in changed):
                layer = self.adapted.get_submodule(name)
                layer.merge()  # type: ignore[operator]
                merged[f"{name}.weight"] = layer.weight.detach()  # type: ignore[operator]
        return merged


def make_backbone(kind: str, source: SourceModel, captured: Program) -> Backbone:
    if kind == "lora":
        return LoraBackbone(source, captured)
    return Backbone(captured, parameter_names(source, captured) if kind == "full" else ())


def parameter_names(source: SourceModel, *parts: nn.Module) -> set[str]:
    """The weights of these parts of the captured Program, but for buffers such as pruning masks."""
    own = dict(source.module.named_parameters(remove_duplicate=False))
    return named_weights(*parts).keys() & own.keys()


def _is_pruned(weight: Tensor) -> bool:
    return weight.ndim > 1 and _PRUNED_SHARE <= float((weight == 0).float().mean()) < 1
