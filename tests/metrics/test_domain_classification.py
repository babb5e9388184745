import numpy as np
import pytest

from shared_ops.metrics.domain_classification import DomainClassificationResult


def make_result(confusion):
    return DomainClassificationResult(["A", "B"], np.array(confusion))


def test_majority_class_prediction_scores_chance():
    result = make_result([[90, 0], [10, 0]])
    assert result.accuracy == result.chance == 0.5


@pytest.mark.parametrize(("sizes", "probability"), [((4, 4), 0.5), ((5, 60), 0.2), ((30, 30), 0.7)])
def test_interval_of_a_random_classifier_rarely_excludes_chance(sizes, probability):
    counts = np.random.default_rng(0).binomial(sizes, probability, (300, 2))
    results = [make_result([[a, sizes[0] - a], [b, sizes[1] - b]]) for a, b in counts]
    assert np.mean([result.interval[0] > 0.5 for result in results]) < 0.06
