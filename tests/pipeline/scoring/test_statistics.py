from collections import Counter

import numpy as np
import pytest
from scipy.stats import binom, binomtest

from sea_eval.pipeline.runner.dry_run import compute_inconclusive_range
from sea_eval.pipeline.scoring.statistics import (
    apply_holm_correction,
    compute_binomial_p_value,
    compute_mcnemar_p_value,
    compute_paired_difference,
    compute_wilson_interval,
    is_above_limit,
    is_below_limit,
    is_chance_accuracy,
)


def build_pair_counts(both, only_first, only_second, neither):
    keys = [(True, True), (True, False), (False, True), (False, False)]
    return Counter(dict(zip(keys, (both, only_first, only_second, neither), strict=True)))


@pytest.mark.parametrize(("count", "total"), [(61, 98), (0, 20), (20, 20), (1, 29)])
def test_wilson_interval_matches_closed_form(count, total):
    z, rate = 1.959964, count / total
    centre = (rate + z * z / (2 * total)) / (1 + z * z / total)
    half_width = (
        z * np.sqrt(rate * (1 - rate) / total + z * z / (4 * total**2)) / (1 + z * z / total)
    )
    assert compute_wilson_interval(count, total) == pytest.approx(
        (centre - half_width, centre + half_width), abs=1e-6
    )


def test_wilson_interval_widens_with_test_count():
    (low, high), (wide_low, wide_high) = (
        compute_wilson_interval(30, 100),
        compute_wilson_interval(30, 100, test_count=4),
    )
    assert wide_low < low < high < wide_high


def test_mcnemar_p_value_is_exact_binomial_tail():
    assert compute_mcnemar_p_value(9, 1) == pytest.approx(2 * 11 / 1024)
    assert compute_mcnemar_p_value(9, 1, "greater") == pytest.approx(11 / 1024)
    assert compute_mcnemar_p_value(0, 0) == 1


def test_newcombe_interval_matches_worked_example():
    # Rates 48/50 and 38/50, with Wilson bounds 0.8654-0.9890 and 0.6259-0.8570, and φ = -0.115.
    paired = compute_paired_difference(build_pair_counts(36, 12, 2, 0))
    assert paired.difference == pytest.approx(0.2)
    assert paired.interval == pytest.approx((0.0569, 0.3404), abs=1e-4)


def test_newcombe_interval_has_nominal_coverage():
    probabilities, rng = [0.45, 0.2, 0.05, 0.3], np.random.default_rng(0)
    intervals = [
        compute_paired_difference(
            build_pair_counts(*map(int, rng.multinomial(80, probabilities)))
        ).interval
        for _ in range(400)
    ]
    assert 0.92 <= np.mean([low <= 0.15 <= high for low, high in intervals]) <= 0.98


def test_holm_correction_is_monotonic_and_keeps_input_order():
    assert apply_holm_correction([0.04, 0.01, 0.03, 0.5]) == pytest.approx([0.09, 0.04, 0.09, 0.5])


@pytest.mark.parametrize(
    ("correct_count", "total", "class_count", "expected"),
    [(2, 100, 1000, True), (20, 100, 1000, False), (57, 100, 2, True), (9, 10, 2, False)],
)
def test_is_chance_accuracy_uses_margin_and_significance(
    correct_count, total, class_count, expected
):
    assert is_chance_accuracy(correct_count, total, class_count) is expected


def test_inconclusive_range_lies_between_last_pass_and_first_breach():
    assert compute_inconclusive_range(100, 0.3, 1) == (0.21, 0.40)
    assert [is_below_limit(count, 100, 0.3) for count in (20, 21)] == [True, False]
    assert [is_above_limit(count, 100, 0.3, 2) for count in (40, 41)] == [False, True]


@pytest.mark.parametrize("is_significant", [is_below_limit, is_above_limit])
@pytest.mark.parametrize(("total", "limit"), [(4, 0.5), (9, 0.3), (100, 0.3), (200, 0.02)])
def test_limit_tests_keep_their_error_rate_at_limit(is_significant, total, limit):
    counts = [count for count in range(total + 1) if is_significant(count, total, limit)]
    assert binom.pmf(counts, total, limit).sum() <= 0.025


@pytest.mark.parametrize("total", [1, 2, 7, 48, 1000, 20_000])
def test_intervals_and_p_values_match_scipy(total):
    for count in {0, 1, total // 7, total * 49 // 100, total // 2, total - 1, total}:
        reference = binomtest(count, total)
        for test_count in (1, 6):
            expected = reference.proportion_ci(1 - 0.05 / test_count, method="wilson")
            assert compute_wilson_interval(count, total, test_count) == pytest.approx(
                tuple(expected), abs=1e-14
            )
        assert compute_mcnemar_p_value(count, total - count) == pytest.approx(reference.pvalue)
        for class_count in (2, 7, 1000):
            expected = binomtest(count, total, 1 / class_count, alternative="greater").pvalue
            p_value = compute_binomial_p_value(count, total, 1 / class_count, "greater")
            assert p_value == pytest.approx(expected)
