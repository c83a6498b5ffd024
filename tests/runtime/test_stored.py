"""Files written by earlier formats. The expected values are what the writing version gave."""

from pathlib import Path

import numpy as np

import depthc

FORMAT_1 = Path(__file__).parents[1] / "stored" / "format-1"


def test_an_artifact_of_format_1_answers_as_it_did_and_saves_again(tmp_path):
    ids = np.array([[1, 2, 3], [4, 5, 6], [7, 7, 1], [2, 2, 2], [6, 1, 5]])
    depthc.load(FORMAT_1).save(tmp_path / "again")
    for folder in (FORMAT_1, tmp_path / "again"):
        trace = depthc.load(folder).trace(input_ids=ids)
        assert trace.paths == [[0], [0, 2], [0], [0, 2], [0, 2]]
        assert list(trace.flops) == [2752, 4864, 2752, 4864, 4864]
        expected = [1.2440, 0.5442, 1.4063, 0.1065, -0.8285]
        np.testing.assert_allclose(trace.outputs.logits[:, 0], expected, atol=1e-4)


def test_a_policy_of_format_1_opens():
    skip, leave = depthc.Policy.load(FORMAT_1).rules
    assert (skip.blocks, skip.part) == ([1], None)
    assert (leave.after, leave.history) == (0, 0)
