import numpy as np
import pytest

from sea_eval.pipeline.scoring.statistics import compute_wilson_interval
from sea_eval.pipeline.studies.results import estimate_difference, estimate_success_rate


def test_success_rate_uses_wilson_interval_for_binary_outcomes():
    estimate = estimate_success_rate([1] * 7 + [0] * 3)
    assert estimate.value == 70
    assert estimate.interval == pytest.approx(
        [100 * bound for bound in compute_wilson_interval(7, 10)]
    )


@pytest.mark.parametrize("fraction", [0, 0.5, 0.875, 1])
def test_intervals_have_positive_width_at_zero_variance(fraction):
    for estimate in estimate_success_rate([fraction] * 24), estimate_difference([fraction] * 24):
        low, high = estimate.interval
        assert -100 <= low <= estimate.value <= high <= 100
        assert high - low > 5


def test_difference_of_two_images_is_not_significant():
    assert estimate_difference([1, 1]).interval[0] < 0 < estimate_difference([1] * 10).interval[0]


@pytest.mark.parametrize(("first", "second"), [(0.5, 0.5), (0.97, 0.9), (0.05, 0.01)])
def test_intervals_reach_nominal_coverage_with_correlated_targets(first, second):
    rng, trial_count, covered = np.random.default_rng(0), 400, np.zeros(2)
    for _ in range(trial_count):
        # Uniform per image and target; with probability 0.7, shared by the image's targets.
        is_shared = rng.random((2, 48, 4)) < 0.7
        difficulty = np.where(is_shared, rng.random((48, 1)), rng.random((2, 48, 4)))
        first_fractions = (difficulty[0] < first).mean(1)
        differences = first_fractions - (difficulty[1] < second).mean(1)
        cases = (
            (estimate_success_rate(first_fractions.tolist()), first),
            (estimate_difference(differences.tolist()), first - second),
        )
        covered += [
            estimate.interval[0] <= 100 * true_value <= estimate.interval[1]
            for estimate, true_value in cases
        ]
    assert min(covered) / trial_count >= 0.93
