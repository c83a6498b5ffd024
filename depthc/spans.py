"""The text form of a list of blocks, such as "0-3,5,(6-7)x2,8-11"."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

from depthc.errors import PolicyError

MAX_CHAIN_LENGTH = 1024

_MAX_TEXT_LENGTH = 16 * MAX_CHAIN_LENGTH
_TOKEN = re.compile(r"\s*(?:([0-9]{1,18})(?:\s*-\s*([0-9]{1,18}))?|[xX]\s*([0-9]{1,18})|([(),]))")


def parse_blocks(text: str) -> list[int]:
    """Expand the text. A span includes both ends, and `xN` repeats what stands before it."""
    if len(text) > _MAX_TEXT_LENGTH:
        raise PolicyError(f"The chain has {len(text)} characters; the limit is {_MAX_TEXT_LENGTH}.")
    text = text.strip()
    blocks: list[int] = []
    open_groups: list[int] = []
    item: int | None = None  # Where in `blocks` the item just read starts; None before an item.
    place = 0
    while place < len(text):
        token = _TOKEN.match(text, place)
        first, last, times, mark = token.groups() if token else (None,) * 4
        if item is None and first is not None:
            item = len(blocks)
            blocks += _span(int(first), int(last or first), len(blocks))
        elif item is None and mark == "(":
            open_groups.append(len(blocks))
        elif item is not None and times is not None:
            blocks[item:] = _repeated(blocks[item:], int(times), item)
        elif item is not None and mark == ")" and open_groups:
            item = open_groups.pop()
        elif item is not None and mark == ",":
            item = None
        else:
            raise _syntax_error(text, f"{text[place:].strip()[:10]!r} at character {place + 1}")
        place = token.end() if token else place
    if item is None or open_groups:
        raise _syntax_error(text, "an unclosed '('" if open_groups else "no block at the end")
    return blocks


def format_blocks(blocks: Sequence[int]) -> str:
    """The inverse of `parse_blocks`."""
    spans = []
    for _, run in itertools.groupby(enumerate(blocks), lambda pair: pair[1] - pair[0]):
        first, *rest = (block for _, block in run)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ",".join(spans)


def check_length(length: int) -> None:
    if length > MAX_CHAIN_LENGTH:
        raise PolicyError(
            f"The chain has {length:,} blocks or more; the limit is {MAX_CHAIN_LENGTH:,}."
        )


def _span(first: int, last: int, already: int) -> range:
    if last < first:
        raise PolicyError(
            f"The span {first}-{last} is reversed. Write {last}-{first}, or list the blocks "
            "one by one to run them backwards."
        )
    check_length(already + last - first + 1)
    return range(first, last + 1)


def _repeated(blocks: list[int], times: int, already: int) -> list[int]:
    if times == 0:
        raise PolicyError("x0 makes an empty span. Leave those blocks out instead.")
    check_length(already + len(blocks) * times)
    return blocks * times


def _syntax_error(text: str, found: str) -> PolicyError:
    if not text:
        return PolicyError("The span or chain is empty; expected blocks such as '0-3,5'.")
    return PolicyError(
        f"Cannot read the chain {text[:60]!r}: found {found}; expected a form such as "
        "'0-3,5,(6-7)x2,8-11'."
    )
