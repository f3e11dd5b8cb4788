"""Computes the exact power and false-positive rate of the test against the baseline.

    python benchmarks/regression_power.py

Between two runs 5% of the images flip each way by chance, and a regression adds upward flips.
"""

from itertools import count

import numpy as np
from scipy.stats import binom

from sea_eval.pipeline.scoring.regression import REGRESSION_SIGNIFICANCE_LEVEL

FLIP_PROBABILITY = 0.05


def compute_power(image_count, increase, test_count=1):
    """Return the probability of detecting an increase in one of `test_count` rates."""
    flip_counts = np.arange(image_count + 1)
    min_upward_flips = binom.isf(REGRESSION_SIGNIFICANCE_LEVEL / test_count, flip_counts, 0.5) + 1
    rejection_probabilities = binom.sf(
        min_upward_flips - 1,
        flip_counts,
        (FLIP_PROBABILITY + increase) / (2 * FLIP_PROBABILITY + increase),
    )
    return (
        binom.pmf(flip_counts, image_count, 2 * FLIP_PROBABILITY + increase)
        @ rejection_probabilities
    )


def find_sample_size(increase, test_count):
    """Return the smallest multiple of 10 images that gives a power of 90%."""
    return next(size for size in count(10, 10) if compute_power(size, increase, test_count) >= 0.9)


if __name__ == "__main__":
    print(
        f"200 images: false-positive rate {compute_power(200, 0):.2%},"
        f" power {compute_power(200, 0.2):.2%} for an increase of 20 points"
    )
    for increase in (0.05, 0.1, 0.2):
        print(
            f"Images to detect an increase of {increase:.0%} with 90% power:"
            f" {find_sample_size(increase, 1)}; among five rates: {find_sample_size(increase, 5)}"
        )
