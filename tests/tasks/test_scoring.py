"""Each task's metric, on cases that can be worked out on paper, or against scikit-learn."""

from types import SimpleNamespace

import numpy as np
import pytest
from sklearn import metrics

from depthc.evaluation.promise import Promise, Reference
from depthc.evaluation.scoring import scoring_of
from depthc.evaluation.scoring.base import objects
from depthc.fitting.labelling import _turn_pairs, follow_words
from depthc.runtime import tasks
from depthc.runtime.tasks.rows import cosine


def scores(task, answers, truth):
    return {n: m(objects(answers), objects(truth)) for n, m in scoring_of(task).metrics.items()}


def test_entity_f1_counts_whole_entities():
    truth = [frozenset({("A", 0, 1), ("B", 3, 3)}), frozenset()]
    answers = [frozenset({("A", 0, 0), ("B", 3, 3)}), frozenset({("A", 2, 2)})]
    assert scores(tasks.Tagger([]), answers, truth) == {"entity_f1": pytest.approx(2 / 5)}


def test_an_answer_takes_its_best_match():
    found = scores(tasks.Answerer(), ["red car", "blue"], [{"big red car", "car"}, {"blue"}])
    assert found == {"f1": pytest.approx((0.8 + 1) / 2), "exact_match": 0.5}


def test_rankings():
    rng = np.random.default_rng(0)
    predicted, grades = rng.random((30, 14)), rng.integers(0, 3, (30, 14))
    found = scores(tasks.Ranker(), (-predicted).argsort().tolist(), grades)
    assert found["ndcg"] == pytest.approx(metrics.ndcg_score(grades, predicted, k=10))
    assert scores(tasks.Ranker(), [[2, 0, 1]], [np.array([1, 0, 0])])["mrr"] == 0.5


def test_mean_iou_leaves_out_unlabelled_pixels():
    rng = np.random.default_rng(0)
    answers, truth = rng.integers(0, 3, (4, 5, 6)), rng.integers(-1, 3, (4, 5, 6))
    expected = metrics.jaccard_score(truth[truth >= 0], answers[truth >= 0], average="macro")
    assert scores(tasks.Segmenter(list("abcd"), 0), answers, truth)["miou"] == pytest.approx(
        expected
    )


def test_average_precision():
    truth = np.array([[0, 0, 10, 10, 1, 0], [20, 0, 10, 10, 1, 0]], float)
    # A hit, its double, and a box whose IoU is 0.72: a hit at five of the ten thresholds.
    found = np.array([[0, 0, 10, 10, 0.9, 0], [0, 0, 10, 10, 0.8, 0], [20, 0, 7.2, 10, 0.7, 0]])
    both, one = (51 + 50 * 2 / 3) / 101, 51 / 101
    expected = {"map": pytest.approx((both + one) / 2), "map50": pytest.approx(both)}
    assert scores(tasks.Detector(["a"]), [found], [truth]) == expected


def test_a_rare_entity_type_cannot_vanish():
    original = objects(frozenset({("RARE" if n < 6 else "USUAL", 0, 0)}) for n in range(1000))
    answers = objects([frozenset()] * 6 + list(original[6:]))
    reference = Reference(tasks.Tagger(["O", "B-RARE", "B-USUAL"]), original)
    assert "'RARE' lost 6 of its 6" in Promise(0.98, None, 0.95).failure(reference, answers)


def test_scored_pairs_are_turned_into_the_order_of_their_scores():
    rng = np.random.default_rng(0)
    before, wanted = rng.normal(size=(40, 16)), rng.random(20)
    outputs = [{"sentence_embedding": row} for row in before]
    _turn_pairs(wanted, outputs)
    after = np.array([own["sentence_embedding"] for own in outputs])
    assert (cosine(after[::2], after[1::2]).argsort() == wanted.argsort()).all()
    assert cosine(before, after).min() > 0.8


def test_lessons_keep_each_words_tag_and_continue_it_in_later_pieces():
    rows = [
        SimpleNamespace(ids=[101, 5, 6, 7, 8, 102], places=[1, 3]),
        SimpleNamespace(ids=[101, 9, 102], places=[1, None]),
    ]
    said = [[1, 1, 0, 0, 2, 1], [2, 0, 1]]
    targets = [{"logits": np.eye(3)[tags] * [9, 3, 3]} for tags in said]
    follow_words(tasks.Tagger(["O", "B-A", "I-A"]), SimpleNamespace(rows=rows, targets=targets))
    assert [own["logits"].argmax(1).tolist() for own in targets] == [[0, 1, 2, 0, 0, 0], [0, 0, 0]]
