import numpy as np
import pytest

from shared_ops.adaptation.domain_shift import DomainShiftResult
from shared_ops.metrics.domain_classification import DomainClassificationResult


@pytest.mark.parametrize(
    ("confusion", "verdict"),
    [
        ([[5, 0], [0, 5]], "different"),
        ([[3, 2], [2, 3]], "inconclusive"),
        ([[16, 14], [13, 17]], "no difference found"),
        ([[97, 3], [3, 1]], "inconclusive"),
        ([[7, 3], [3, 7]], "inconclusive"),
        (None, "inconclusive"),
    ],
)
def test_the_verdict_follows_from_the_confusion_matrix(confusion, verdict):
    classification = confusion and DomainClassificationResult(["A", "B"], np.array(confusion))
    assert DomainShiftResult({}, classification, {}).verdict == verdict
