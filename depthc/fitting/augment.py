"""More texts from few. The original model answers them, so they need not keep a label."""

from __future__ import annotations

import itertools
import random
from collections.abc import Sequence

from tokenizers import Tokenizer

from depthc.fitting.split import Item
from depthc.fitting.subject import Subject
from depthc.runtime.text import Text

_REPLACED = 0.25
_MOST_DROPPED = 0.15


def variations(subject: Subject, items: Sequence[Item], count: int) -> list[Text]:
    """Up to `count` new texts: a stretch of one, half the time joined to a stretch of another."""
    rng, texts = random.Random(0), _texts(subject, items)

    def vary(text: str) -> str:
        other = rng.choice(texts)
        stretches = [text, other if isinstance(other, str) else rng.choice(other)]
        return " ".join(_stretch(part, rng) for part in stretches[: rng.randint(1, 2)])

    made: list[Text] = []
    for text in rng.choices(texts, k=count) if texts else ():
        made.append(vary(text) if isinstance(text, str) else (vary(text[0]), vary(text[1])))
    return _new(made, texts)


def _stretch(text: str, rng: random.Random) -> str:
    words = text.split()
    length = rng.randint((len(words) + 3) // 4, len(words))
    start = rng.randint(0, len(words) - length)
    return " ".join(words[start : start + length]) or text


def rewordings(subject: Subject, items: Sequence[Item], count: int) -> list[Text]:
    """Up to `count` new texts, in which some words are dropped and some become any other word.

    They show a head what the model makes of words that the data lacks. A word changes alike in
    both texts of a pair, so that what the two have in common stays.
    """
    rng, texts = random.Random(0), _texts(subject, items)
    vocabulary = _words(subject.encoder.tokenizer_json) if texts else []

    def reword(sides: Sequence[str]) -> list[str]:
        words = dict.fromkeys(" ".join(sides).split())
        new = {word: rng.choice(vocabulary or [word]) for word in words if rng.random() < _REPLACED}
        dropped = rng.uniform(0, _MOST_DROPPED)
        changed = [[new.get(word, word) for word in side.split()] for side in sides]
        return [" ".join([w for w in side if rng.random() >= dropped] or side) for side in changed]

    made: list[Text] = []
    for text in itertools.islice(itertools.cycle(texts), count):
        first, *second = reword([text] if isinstance(text, str) else text)
        made.append((first, second[0]) if second else first)
    return _new(made, texts)


def _texts(subject: Subject, items: Sequence[Item]) -> list[Text]:
    """None for images, which are not varied."""
    return [part for e, _ in items if subject.reads_text for part in subject.task.parts(e.input)]


def _words(tokenizer_json: str) -> list[str]:
    tokenizer = Tokenizer.from_str(tokenizer_json)
    pieces = tokenizer.decode_batch([[index] for index in range(tokenizer.get_vocab_size())])
    return [word for word in map(str.strip, pieces) if word.isalpha() and len(word) > 1]


def _new(made: Sequence[Text], texts: Sequence[Text]) -> list[Text]:
    known = set(texts)
    return [text for text in dict.fromkeys(made) if text not in known]
