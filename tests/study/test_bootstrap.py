"""Compare the vectorized bootstrap with scoring each resample separately."""

import numpy as np
import pytest

from fyolo.evaluation import Scores, bootstrap
from tests.evaluation.test_metrics import ELSEWHERE, NAMES, A, ranked, sample, scene


def score_resamples_naively(samples, predictions, counts):
    for column in counts.T:
        indices = np.repeat(np.arange(len(samples)), column)
        scores = Scores([samples[index] for index in indices], [predictions[index] for index in indices], NAMES)
        yield scores.map50_voc07, scores.map50_all_point


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("block_size", [50, bootstrap._BLOCK])
def test_resample_scores_match_the_reference(seed, block_size, monkeypatch):
    monkeypatch.setattr(bootstrap, "_BLOCK", block_size)
    samples, predictions = scene(seed, difficult=0.15, crowd=0.1)
    rng = np.random.default_rng(seed)
    # Confidences tie between images, but not within one, where the order of copies is arbitrary.
    predictions = [
        prediction._replace(confidence=rng.permutation(40)[: len(prediction.xyxy)] / 40) for prediction in predictions
    ]
    counts = bootstrap.draw_resamples(len(samples), 30, seed)
    actual = bootstrap.score_resamples(Scores(samples, predictions, NAMES).matches, counts)
    assert np.ptp(actual.map50_all_point) > 0.05
    np.testing.assert_allclose(
        np.column_stack(actual), list(score_resamples_naively(samples, predictions, counts)), atol=1e-12
    )


def test_absent_classes_and_resamples_without_objects_are_excluded():
    scores = Scores([sample(A), sample(A, class_id=1), sample([])], [ranked(A), ranked(), ranked(ELSEWHERE)], NAMES)
    counts = np.array([[3, 0, 0], [2, 1, 0], [0, 3, 0], [0, 0, 3]], np.uint8).T
    assert bootstrap.score_resamples(scores.matches, counts).map50_all_point.tolist() == [1, 0.5, 0]


def test_resamples_are_full_size_and_deterministic():
    counts = bootstrap.draw_resamples(300)
    assert (counts.sum(0) == 300).all() and (counts == bootstrap.draw_resamples(300)).all()
    assert (counts == 0).mean() == pytest.approx(1 / np.e, abs=0.01)


def test_confidence_interval_of_recall_matches_the_binomial_interval():
    scores = Scores([sample(A)] * 400, [ranked(A), ranked()] * 200, NAMES)
    resampled = bootstrap.score_resamples(scores.matches, bootstrap.draw_resamples(400))
    assert bootstrap.compute_confidence_interval(resampled.map50_all_point) == pytest.approx((0.451, 0.549), abs=0.008)
