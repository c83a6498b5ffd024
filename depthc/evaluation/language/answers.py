"""Finds the final answer in a worked solution, and compares it with the key."""

from __future__ import annotations

import re
from fractions import Fraction

_NUMBER = re.compile(r"(?<![\w)])-?\d[\d,]*(?:\.\d+)?(?:/\d+)?")
_DRESSING = re.compile(r"\\(?:left|right|[!,;$%]|text(?=\{))|\^\{?\\circ\}?|[\s$%]")
_FRACTION = re.compile(r"\\[dt]?frac(?:\{([^{}]*)\}|(\d))(?:\{([^{}]*)\}|(\d))")


def final_answer(solution: str) -> str:
    """The last \\boxed{...}, or what follows "####", or else the last number."""
    _, boxed, after = solution.rpartition("\\boxed{")
    if boxed:
        depth = 1
        for end, character in enumerate(after):
            depth += (character == "{") - (character == "}")
            if depth == 0:
                return after[:end]
    _, marked, after = solution.rpartition("####")
    numbers = _NUMBER.findall(after)
    return numbers[0 if marked else -1] if numbers else ""


def same_answer(found: str, key: str) -> bool:
    """Numbers compare by value, and all else as text without its LaTeX spacing."""
    return _plain(found) == _plain(key)


def _plain(answer: str) -> Fraction | str:
    text = _FRACTION.sub(r"{\1\2}/{\3\4}", _DRESSING.sub("", answer)).rstrip(".,")
    bare = re.sub(r"[{}]|(?<=\d),(?=\d{3}\b)", "", text)
    is_number = re.fullmatch(r"-?(\d{1,99}(/0*[1-9]\d{0,99})?|\d{0,99}\.\d{1,99})", bare)
    return Fraction(bare) if is_number else re.sub(r"^\{([^{}]*)\}$", r"\1", text)
