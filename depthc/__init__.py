"""depthc compiles a transformer to spend depth only where an input needs it.

Names resolve on first use, so that `depthc.load` imports no torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from depthc.api import compile as compile
    from depthc.api import export as export
    from depthc.api import search as search
    from depthc.api import train as train
    from depthc.backends.staged.shapes import Shapes as Shapes
    from depthc.bundling import bundle as bundle
    from depthc.errors import DepthcError as DepthcError
    from depthc.fitting.budget import Budget as Budget
    from depthc.policies.gates import Certainty as Certainty
    from depthc.policies.gates import ChanceMargin as ChanceMargin
    from depthc.policies.gates import ConstantGate as ConstantGate
    from depthc.policies.gates import DistanceFrom as DistanceFrom
    from depthc.policies.gates import LabelMargin as LabelMargin
    from depthc.policies.gates import Margin as Margin
    from depthc.policies.gates import Patience as Patience
    from depthc.policies.gates import PooledLinear as PooledLinear
    from depthc.policies.gates import SemanticGate as SemanticGate
    from depthc.policies.gates import Unlikely as Unlikely
    from depthc.policies.gates import masked_mean as masked_mean
    from depthc.policies.heads import Tagging as Tagging
    from depthc.policies.heads import TokenHead as TokenHead
    from depthc.policies.policy import Policy as Policy
    from depthc.policies.routers import WindowRouter as WindowRouter
    from depthc.policies.rules import AnyPath as AnyPath
    from depthc.policies.rules import Chain as Chain
    from depthc.policies.rules import Exit as Exit
    from depthc.policies.rules import Loop as Loop
    from depthc.policies.rules import Merge as Merge
    from depthc.policies.rules import Parallel as Parallel
    from depthc.policies.rules import Retry as Retry
    from depthc.policies.rules import Route as Route
    from depthc.policies.rules import Skip as Skip
    from depthc.policies.rules import Weights as Weights
    from depthc.prompted import Prompted as Prompted
    from depthc.runtime.language import LanguageModel as LanguageModel
    from depthc.runtime.loader import load as load
    from depthc.runtime.model import CompiledModel as CompiledModel
    from depthc.sources import Trusted as Trusted
    from depthc.training.checkpoint import Checkpoints as Checkpoints

_NAMES = {
    "api": ["compile", "export", "search", "train"],
    "prompted": ["Prompted"],
    "backends.staged.shapes": ["Shapes"],
    "bundling": ["bundle"],
    "errors": ["DepthcError"],
    "fitting.budget": ["Budget"],
    "policies.gates": [
        *("Certainty", "ConstantGate", "DistanceFrom", "LabelMargin", "Margin", "Patience"),
        *("ChanceMargin", "PooledLinear", "SemanticGate", "Unlikely", "masked_mean"),
    ],
    "policies.heads": ["Tagging", "TokenHead"],
    "sources": ["Trusted"],
    "policies.policy": ["Policy"],
    "policies.routers": ["WindowRouter"],
    "policies.rules": [
        *("AnyPath", "Chain", "Exit", "Loop", "Merge"),
        *("Parallel", "Retry", "Route", "Skip", "Weights"),
    ],
    "training.checkpoint": ["Checkpoints"],
    "runtime.model": ["CompiledModel"],
    "runtime.language": ["LanguageModel"],
    "runtime.loader": ["load"],
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'depthc' has no attribute {name!r}")
    return getattr(importlib.import_module(f"depthc.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
