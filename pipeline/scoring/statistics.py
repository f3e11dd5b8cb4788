"""Confidence intervals and significance tests for single and paired rates.

`scipy.stats` is imported where it is used, so that commands that score nothing start faster.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, Self

SIGNIFICANCE_LEVEL = 0.05
ONE_SIDED_SIGNIFICANCE_LEVEL = SIGNIFICANCE_LEVEL / 2
BREACH_TEST_FAMILY_COUNT = 2  # overall rates and class rates share the significance level equally
CHANCE_ACCURACY_MARGIN = 0.05

Interval = tuple[float, float]
# A 2 × 2 contingency table: the image count for each pair of (first, second) successes.
PairCounts = Counter[tuple[bool, bool]]


@dataclass(frozen=True)
class Rate:
    """A proportion and its Wilson 95% interval. Both are None if `total` is 0."""

    count: int
    total: int
    rate: float | None
    interval: Interval | None

    @classmethod
    def from_counts(cls, count: int, total: int) -> Self:
        """Build the rate of `count` successes in `total` trials."""
        if total == 0:
            return cls(0, 0, None, None)
        return cls(count, total, count / total, compute_wilson_interval(count, total))


@dataclass(frozen=True)
class PairedDifference:
    """The first rate minus the second, on the images that are scored in both.

    Attributes:
        pairs: The number of such images.
        only_first: Images that are a success in the first rate only.
        only_second: Images that are a success in the second rate only.
        difference: From -1 to 1.
        interval: Newcombe's 95% interval of `difference`.
        p_value: From the two-sided exact McNemar test.
    """

    pairs: int
    only_first: int
    only_second: int
    difference: float
    interval: Interval
    p_value: float


@lru_cache(maxsize=4096)  # classes often have equal counts
def compute_wilson_interval(count: int, total: int, test_count: int = 1) -> Interval:
    """Compute Wilson's 95% score interval, without continuity correction.

    Args:
        count: The number of successes, from 0 to `total`.
        total: The number of trials, at least 1.
        test_count: The number of simultaneous intervals, for the Bonferroni correction.

    Returns:
        The lower and upper bounds, from 0 to 1.
    """
    from scipy.stats import binomtest

    confidence_level = 1 - SIGNIFICANCE_LEVEL / test_count
    low, high = binomtest(count, total).proportion_ci(confidence_level, method="wilson")
    return float(low), float(high)


@lru_cache(maxsize=4096)
def compute_binomial_p_value(
    count: int, total: int, probability: float, alternative: Literal["two-sided", "greater", "less"]
) -> float:
    """Compute the exact binomial test's p-value for `count` successes; 1 if `total` is 0."""
    from scipy.stats import binomtest

    return float(binomtest(count, total, probability, alternative).pvalue) if total else 1.0


def is_below_limit(count: int, total: int, limit: float) -> bool:
    """Return whether the rate `count / total` is significantly below `limit`.

    The test is exact, because a test by Wilson's interval exceeds its nominal error rate.
    """
    return (
        count < limit * total
        and compute_binomial_p_value(count, total, limit, "less") <= ONE_SIDED_SIGNIFICANCE_LEVEL
    )


def is_above_limit(count: int, total: int, limit: float, test_count: int = 1) -> bool:
    """Return whether the rate `count / total` is significantly above `limit`.

    The test is exact, with the Bonferroni correction for `test_count` simultaneous tests.
    """
    return (
        count > limit * total
        and compute_binomial_p_value(count, total, limit, "greater")
        <= ONE_SIDED_SIGNIFICANCE_LEVEL / test_count
    )


def compute_mcnemar_p_value(
    only_first: int, only_second: int, alternative: Literal["two-sided", "greater"] = "two-sided"
) -> float:
    """Compute the p-value of the exact McNemar test from the two discordant pair counts.

    With `alternative="greater"`, the alternative hypothesis is that the first rate is higher.
    """
    return compute_binomial_p_value(only_first, only_first + only_second, 0.5, alternative)


def compute_paired_difference(counts: PairCounts) -> PairedDifference:
    """Compare two paired rates, given a contingency table of at least one pair.

    The interval is method 10 of Newcombe's 1998 paper on paired proportions.
    """
    both, neither = counts[True, True], counts[False, False]
    only_first, only_second = counts[True, False], counts[False, True]
    total, first_count, second_count = counts.total(), both + only_first, both + only_second
    first_rate, second_rate = first_count / total, second_count / total
    first_low, first_high = compute_wilson_interval(first_count, total)
    second_low, second_high = compute_wilson_interval(second_count, total)

    determinant: float = both * neither - only_first * only_second
    if determinant > 0:
        determinant = max(determinant - total / 2, 0)  # continuity correction
    marginal_product = first_count * (total - first_count) * second_count * (total - second_count)
    correlation = determinant / math.sqrt(marginal_product) if marginal_product else 0

    def combine_errors(first: float, second: float) -> float:
        return math.sqrt(first * first - 2 * correlation * first * second + second * second)

    difference = (only_first - only_second) / total
    interval = (
        difference - combine_errors(first_rate - first_low, second_high - second_rate),
        difference + combine_errors(first_high - first_rate, second_rate - second_low),
    )
    p_value = compute_mcnemar_p_value(only_first, only_second)
    return PairedDifference(total, only_first, only_second, difference, interval, p_value)


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Adjust `p_values` for multiple testing by Holm's step-down method, keeping their order."""
    adjusted, running_max = [1.0] * len(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        running_max = max(running_max, (len(p_values) - rank) * p_values[index])
        adjusted[index] = min(1.0, running_max)
    return adjusted


def is_chance_accuracy(correct_count: int, total: int, class_count: int) -> bool:
    """Return whether an accuracy is at chance level.

    It is if it exceeds chance by at most `CHANCE_ACCURACY_MARGIN`, or if it is closer to chance
    than to 100% and not significantly above chance.
    """
    chance, accuracy = 1 / class_count, correct_count / total
    return accuracy <= chance + CHANCE_ACCURACY_MARGIN or (
        accuracy < (1 + chance) / 2
        and compute_binomial_p_value(correct_count, total, chance, "greater") > SIGNIFICANCE_LEVEL
    )
