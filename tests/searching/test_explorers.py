import itertools
import random
import zlib

import pytest

from depthc.searching.edits import Edits, is_routable
from depthc.searching.explorers import random_edits, tree_search
from depthc.searching.settings import Settings


def edits(blocks, **settings):
    return Edits(Settings.of(settings).settled(blocks, has_keys=True), blocks)


def tried(explorer, reward, most=10**6):
    paths = [next(explorer)]
    try:
        while len(paths) < most:
            paths.append(explorer.send(reward(paths[-1])))
    except StopIteration:
        pass
    return paths


def reachable(rules):
    found, pending = {rules.untouched}, [rules.untouched]
    while pending:
        new = set(rules.of(pending.pop())) - found
        found |= new
        pending += new
    return found


def test_an_edit_skips_or_repeats_up_to_four_blocks_up_to_four_times():
    path = tuple(range(30))
    skips, repeats = (edits(30, space=space).of(path) for space in ("skip", "repeat"))
    assert len(skips) == 30 + 29 + 28 + 27 and len(repeats) == 4 * len(skips)
    assert {len(p) for p in skips} == {26, 27, 28, 29} and max(map(len, repeats)) == 46
    assert set(edits(30).of(path)) == {*skips, *repeats}
    assert max(map(len, edits(30, max_length=33).of(path))) == 33


def test_dr_llms_paths_are_those_that_routers_can_take():
    counts = set(itertools.product(range(3), repeat=4)) - {(0, 0, 0, 0)}
    expected = {tuple(b for b, n in enumerate(turns) for _ in range(n)) for turns in counts}
    assert reachable(edits(4, method="dr-llm")) == expected
    assert not any(map(is_routable, [(0, 1, 0), (1, 1, 1)]))


@pytest.mark.parametrize("kind", [tree_search, random_edits])
@pytest.mark.parametrize("space", ["joint", "skip", "repeat"])
def test_every_path_is_tried_exactly_once(kind, space):
    rules = edits(3, space=space, max_length=5)
    paths = tried(kind(rules, random.Random(0)), lambda path: zlib.crc32(bytes(path)) % 2)
    assert paths[0] == (0, 1, 2) and sorted(paths) == sorted(reachable(rules))


def test_the_tree_search_follows_its_rewards_and_the_control_does_not():
    def right(path):
        return {0, 1, 2, 9, 17, 18, 19} <= set(path)

    def shortest(kind, seed):
        return min(map(len, filter(right, tried(kind(edits(20), random.Random(seed)), right, 200))))

    searched, drawn = (
        sum(shortest(k, seed) for seed in range(5)) for k in (tree_search, random_edits)
    )
    assert searched < 0.75 * drawn
