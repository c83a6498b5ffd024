"""The policy file: safetensors, with the rules as JSON in its metadata."""

from __future__ import annotations

import copy
import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import nn

from depthc.errors import DepthcError, PolicyError, summary_of
from depthc.policies.gates import ConstantGate, LabelMargin, Margin, PooledLinear
from depthc.policies.heads import TokenHead
from depthc.policies.rules import Chain, Exit, Loop, Route, Rule, Skip
from depthc.runtime.manifest import POLICY_FILE

FORMAT = 1

_KEY = "depthc_policy"
_RULES = {rule.__name__: rule for rule in (Chain, Skip, Loop, Route, Exit)}
_BUILT_IN: dict[str, type[nn.Module]] = {
    module.__name__: module
    for module in (PooledLinear, TokenHead, ConstantGate, Margin, LabelMargin)
}


def write_policy(path: Path, rules: Sequence[Rule], fingerprint: str | None) -> None:
    numbers: dict[nn.Module, int] = {}

    def stored(field: Any) -> Any:
        if isinstance(field, nn.Module):
            return {"module": numbers.setdefault(field, len(numbers))}
        return field

    listed = [
        {"rule": type(rule).__name__} | {name: stored(item) for name, item in vars(rule).items()}
        for rule in rules
    ]
    modules = [_describe(module) for module in numbers]
    header = {"format": FORMAT, "fingerprint": fingerprint, "rules": listed, "modules": modules}
    # Copies, because safetensors refuses tensors that share memory.
    weights = {
        f"{number}.{name}": tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        for module, number in numbers.items()
        for name, tensor in module.state_dict().items()
    }
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            staged = Path(folder, path.name)
            staged.write_bytes(safetensors.torch.save(weights, {_KEY: json.dumps(header)}))
            staged.replace(path)
    except OSError as error:
        raise PolicyError(f"Cannot write the policy to {path}: {error.strerror}.") from error


def read_policy(path: Path, own_modules: Sequence[nn.Module]) -> tuple[list[Rule], str | None]:
    path = path / POLICY_FILE if path.is_dir() else path
    if not path.is_file():
        raise PolicyError(f"There is no policy file at {path}.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads(file.metadata()[_KEY])
            weights = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if header["format"] > FORMAT:
            raise PolicyError(
                f"{path} has policy format {header['format']}; this depthc reads up to {FORMAT}. "
                "Upgrade depthc."
            )
        modules = list(_rebuild(header["modules"], weights, own_modules))
        return [_rule(entry, modules) for entry in header["rules"]], header["fingerprint"]
    except DepthcError:
        raise
    except Exception as error:
        raise PolicyError(f"{path} is damaged, or is no policy ({summary_of(error)}).") from error


def _describe(module: nn.Module) -> dict[str, Any]:
    name = type(module).__name__
    return {
        "class": name,
        "settings": module.settings if _BUILT_IN.get(name) is type(module) else None,
    }


def _rebuild(
    entries: list[dict[str, Any]], weights: dict[str, torch.Tensor], own: Sequence[nn.Module]
) -> Iterator[nn.Module]:
    needed = [entry["class"] for entry in entries if entry["settings"] is None]
    if needed != [type(module).__name__ for module in own]:
        raise PolicyError(
            f"The policy stores weights for your own modules {needed}, and was given "
            f"{[type(module).__name__ for module in own]}. Pass one instance of each, in that "
            "order: Policy.load(path, modules=[...])."
        )
    supplied = iter(own)
    for number, entry in enumerate(entries):
        if entry["settings"] is None:
            module = copy.deepcopy(next(supplied))
        else:
            with torch.device("meta"):  # So that a size in the file cannot exhaust memory.
                module = _BUILT_IN[entry["class"]](**entry["settings"])
        prefix = f"{number}."
        state = {
            key.removeprefix(prefix): t for key, t in weights.items() if key.startswith(prefix)
        }
        try:
            module.load_state_dict(state, assign=True)
        except RuntimeError as error:
            detail = " ".join(str(error).split())
            raise PolicyError(f"The stored weights do not fit the module. {detail}") from error
        yield module


def _rule(entry: dict[str, Any], modules: list[nn.Module]) -> Rule:
    fields: dict[str, Any] = {
        name: modules[item["module"]] if isinstance(item, dict) else item
        for name, item in entry.items()
    }
    return _RULES[fields.pop("rule")](**fields)
