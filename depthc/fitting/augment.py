"""More texts from few. The original model answers them, so they need not keep a label."""

from __future__ import annotations

import random
from collections.abc import Sequence

from depthc.runtime.text import Text


def variations(texts: Sequence[Text], count: int) -> list[Text]:
    """Up to `count` new texts: a stretch of one, half the time joined to a stretch of another."""
    rng = random.Random(0)

    def vary(text: str) -> str:
        other = rng.choice(texts)
        stretches = [text, other if isinstance(other, str) else rng.choice(other)]
        return " ".join(_stretch(part, rng) for part in stretches[: rng.randint(1, 2)])

    made: list[Text] = []
    for text in rng.choices(texts, k=count):
        made.append(vary(text) if isinstance(text, str) else (vary(text[0]), vary(text[1])))
    known = set(texts)
    return [text for text in dict.fromkeys(made) if text not in known]


def _stretch(text: str, rng: random.Random) -> str:
    words = text.split()
    length = rng.randint((len(words) + 3) // 4, len(words))
    start = rng.randint(0, len(words) - length)
    return " ".join(words[start : start + length]) or text
