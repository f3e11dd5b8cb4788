from collections import Counter

import numpy as np
import pytest

from sea_eval.pipeline.scoring.regression import mark_regressions
from sea_eval.pipeline.scoring.results import BaselineChange
from sea_eval.pipeline.scoring.statistics import compute_paired_difference


@pytest.mark.parametrize(("increase", "min_rate", "max_rate"), [(0, 0, 0.02), (0.2, 0.9, 1)])
def test_mark_regressions_detection_rate_in_simulated_runs(increase, min_rate, max_rate):
    rng, detection_count = np.random.default_rng(0), 0
    probabilities = [0.05 + increase, 0.05, 0.9 - increase]
    for only_new, only_old, neither in rng.multinomial(200, probabilities, 1000).tolist():
        counts = Counter(
            {(True, False): only_new, (False, True): only_old, (False, False): neither}
        )
        row = BaselineChange(
            "shop", "", "sea", "label-change", "old", paired=compute_paired_difference(counts)
        )
        detection_count += mark_regressions([row])[0].rose
    assert min_rate <= detection_count / 1000 <= max_rate
