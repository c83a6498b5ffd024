"""The policy file: safetensors, with the rules as JSON in its metadata."""

from __future__ import annotations

import copy
import functools
import json
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import nn

from depthc.errors import DepthcError, PolicyError, summary_of
from depthc.policies import gates
from depthc.policies.curve import Curve, Family, Point
from depthc.policies.heads import Tagging, TokenHead
from depthc.policies.routers import WindowRouter
from depthc.policies.rules import Rule, Weights
from depthc.runtime.folders import staging
from depthc.runtime.manifest import POLICY_FILE

FORMAT = 6

_KEY = "depthc_policy"
_RULES = {rule.__name__: rule for rule in typing.get_args(Rule)}
_BUILT_IN: dict[str, type[nn.Module]] = {
    module.__name__: module
    for module in (
        *(gates.PooledLinear, gates.SemanticGate, gates.ConstantGate, TokenHead, WindowRouter),
        *(Tagging, gates.Unlikely, gates.ChanceMargin),
        *(gates.Margin, gates.LabelMargin, gates.DistanceFrom, gates.Certainty, gates.Patience),
    )
}


class _Writer:
    """Rules as JSON. A module or a set of weights is stored once, however many rules hold it."""

    def __init__(self) -> None:
        self.modules: dict[nn.Module, int] = {}
        self.weights: dict[Weights, int] = {}

    def rules(self, rules: Sequence[Rule]) -> list[dict[str, Any]]:
        return [{"rule": type(rule).__name__} | self._fields(rule) for rule in rules]

    def curve(self, curve: Curve) -> dict[str, Any]:
        families = list(dict.fromkeys(point.family for point in curve.points))
        return vars(curve) | {
            "families": [[self.rules(f.fixed), self.rules(f.exits)] for f in families],
            "points": [[families.index(p.family), list(p.thresholds)] for p in curve.points],
        }

    def tensors(self) -> dict[str, torch.Tensor]:
        groups = {f"{number}.": module.state_dict() for module, number in self.modules.items()}
        groups |= {f"weights{number}.": rule.tensors for rule, number in self.weights.items()}
        # Copies, because safetensors refuses tensors that share memory.
        return {
            prefix + name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
            for prefix, group in groups.items()
            for name, tensor in group.items()
        }

    def _fields(self, rule: Rule) -> dict[str, Any]:
        if isinstance(rule, Weights):
            return {"number": self.weights.setdefault(rule, len(self.weights))}
        return {name: self._field(item) for name, item in vars(rule).items()}

    def _field(self, item: Any) -> Any:
        if isinstance(item, nn.Module):
            return {"module": self.modules.setdefault(item, len(self.modules))}
        return item


class _Reader:
    def __init__(self, modules: list[nn.Module], tensors: dict[str, torch.Tensor]) -> None:
        self.modules = modules
        self.weights = functools.cache(lambda n: Weights(_group(tensors, f"weights{n}.")))

    def rules(self, entries: list[dict[str, Any]]) -> list[Any]:
        return list(map(self._rule, entries))

    def curve(self, entry: dict[str, Any]) -> Curve:
        families = [Family(*map(self.rules, lists)) for lists in entry["families"]]
        points = [Point(families[number], thresholds) for number, thresholds in entry["points"]]
        if any(len(point.thresholds) != len(point.family.exits) for point in points):
            raise ValueError("a point of its curve has the wrong number of thresholds")
        return Curve(points, entry["data_digest"], entry["held_out"])

    def _rule(self, entry: dict[str, Any]) -> Rule:
        if entry["rule"] == "Weights":
            return self.weights(entry["number"])
        fields: dict[str, Any] = {
            name: self.modules[item["module"]] if isinstance(item, dict) else item
            for name, item in entry.items()
        }
        return _RULES[fields.pop("rule")](**fields)


def write_policy(
    path: Path, rules: Sequence[Rule], fingerprint: str | None, curve: Curve | None
) -> None:
    writer = _Writer()
    header = {
        "format": FORMAT,
        "fingerprint": fingerprint,
        "rules": writer.rules(rules),
        "curve": curve and writer.curve(curve),
        "modules": [_describe(module) for module in writer.modules],
    }
    try:
        with staging(path) as staged:
            staged.write_bytes(safetensors.torch.save(writer.tensors(), {_KEY: json.dumps(header)}))
    except OSError as error:
        raise PolicyError(f"Cannot write the policy to {path}: {error.strerror}.") from error


def read_policy(
    path: Path, own_modules: Sequence[nn.Module]
) -> tuple[list[Rule], str | None, Curve | None]:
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
        reader = _Reader(list(_rebuild(header["modules"], weights, own_modules)), weights)
        curve = reader.curve(header["curve"]) if header.get("curve") else None
        return reader.rules(header["rules"]), header["fingerprint"], curve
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
        try:
            module.load_state_dict(_group(weights, f"{number}."), assign=True)
        except RuntimeError as error:
            detail = " ".join(str(error).split())
            raise PolicyError(f"The stored weights do not fit the module. {detail}") from error
        yield module


def _group(tensors: dict[str, torch.Tensor], prefix: str) -> dict[str, torch.Tensor]:
    return {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}
