import contextlib
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from depthc import Chain
from depthc.errors import PolicyError
from depthc.spans import format_blocks, parse_blocks

seeded = settings(derandomize=True, database=None, deadline=None)


@pytest.mark.parametrize(
    ("text", "blocks"),
    [
        ("0-3,5,(6-7)x2,8-11", [0, 1, 2, 3, 5, 6, 7, 6, 7, 8, 9, 10, 11]),
        (" 2 x 3 , 1 - 1 ", [2, 2, 2, 1]),
        ("(0,(1)x2)X2", [0, 1, 1, 0, 1, 1]),
    ],
)
def test_chain_text(text, blocks):
    assert Chain(text).blocks == blocks


@pytest.mark.parametrize(
    ("chain", "message"),
    [
        ("", "empty"),
        ([], "empty"),
        ("5-2", "5-2 is reversed"),
        ("(1-2)x0", "empty span"),
        ("()", r"found '\)' at character 2"),
        ("0,,1", "found ',1'"),
        ("(0-1", "unclosed"),
        ("0,", "no block at the end"),
        ("-1", "found '-1'"),
        ([0, -1], "found -1"),
        ([1.5], "whole number"),
        ("0-99999999999", "limit is 1,024"),
        ("((0x999)x999)x999", "limit is 1,024"),
        ("(" * 100_000, "characters; the limit"),
        (itertools.count(), "limit is 1,024"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_chain_names_its_fault(chain, message):
    with pytest.raises(PolicyError, match=message):
        Chain(chain)


@seeded
@given(st.lists(st.integers(0, 12), min_size=1, max_size=40))
def test_formatting_then_parsing_changes_nothing(blocks):
    assert parse_blocks(format_blocks(blocks)) == blocks


@settings(seeded, max_examples=500)
@given(st.text("0123456789-,()x ٣", max_size=20))
def test_any_text_gives_blocks_or_our_error(text):
    with contextlib.suppress(PolicyError):
        assert 1 <= len(parse_blocks(text)) <= 1024
