"""From JSON to dataclasses, with every value checked against its field's annotation.

The runtime may import no library for this, and Python 3.8 cannot evaluate `list[int] | None`.
"""

from __future__ import annotations

import dataclasses
import sys
from typing import Any, TypeVar

T = TypeVar("T")
_PLAIN: dict[str, Any] = {"str": [str], "int": [int], "bool": [bool], "float": [float, int]}
_LARGEST = 1 << 62


def from_json(kind: type[T], content: Any) -> T:
    """Raises a TypeError that names what does not fit."""
    fields: Any = {field.name: field.type for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    if not isinstance(content, dict) or not content.keys() <= fields.keys():
        raise TypeError(f"expected the fields of a {kind.__name__}; found {content!r:.60}")
    scope = vars(sys.modules[kind.__module__])
    return kind(**{name: _value(fields[name], item, scope) for name, item in content.items()})


def _value(annotation: str, item: Any, scope: dict[str, Any]) -> Any:
    if annotation.endswith(" | None"):
        return None if item is None else _value(annotation[: -len(" | None")], item, scope)
    outer, _, inner = annotation.partition("[")
    if outer == "list" and isinstance(item, list):
        return [_value(inner[:-1], part, scope) for part in item]
    if outer == "dict" and isinstance(item, dict):
        return {key: _value(inner[len("str, ") : -1], part, scope) for key, part in item.items()}
    if dataclasses.is_dataclass(scope.get(outer)):
        return from_json(scope[outer], item)
    fits = type(item) in _PLAIN.get(outer, ()) and (type(item) is not int or abs(item) < _LARGEST)
    if not fits and outer != "Any":
        raise TypeError(f"expected {annotation}; found {item!r:.60}")
    return item
