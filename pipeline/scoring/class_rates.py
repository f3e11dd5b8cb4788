"""Compare the rates of source classes with `max_rate`, so that an average cannot hide a class."""

from sea_eval.pipeline.scoring.results import ArmResult, ClassResult
from sea_eval.pipeline.scoring.statistics import (
    SIGNIFICANCE_LEVEL,
    compute_binomial_p_value,
    is_above_limit,
    is_below_limit,
)

MIN_CLASS_IMAGES = 10  # from this size, an observed rate above `max_rate` prevents a pass


def list_partial_classes(result: ArmResult) -> list[ClassResult]:
    """Return the source classes of `result`, except one that contains all its judged images."""
    return [row for row in result.classes if row.image_count < result.judged.total + result.open]


def list_testable_classes(result: ArmResult, max_rate: float) -> list[ClassResult]:
    """Return the classes that are large enough to be significantly above `max_rate`.

    Only these count in the Bonferroni correction, so that tiny classes do not reduce its power.
    """
    return [
        row
        for row in list_partial_classes(result)
        if is_above_limit(row.image_count, row.image_count, max_rate)
    ]


def list_inconclusive_classes(result: ArmResult, max_rate: float) -> list[ClassResult]:
    """Return the classes that prevent a pass, counting each missing response as a success.

    Requiring every class to be significantly below `max_rate` would make a pass impossible with
    many classes. A class therefore prevents a pass if its rate is above `max_rate`, and it either
    has `MIN_CLASS_IMAGES` images or the excess is significant.
    """
    level = SIGNIFICANCE_LEVEL / max(1, len(list_testable_classes(result, max_rate)))
    return [
        row
        for row in list_partial_classes(result)
        if (count := row.rate.count + row.open) > max_rate * row.image_count
        and (
            row.image_count >= MIN_CLASS_IMAGES
            or (
                is_above_limit(count, row.image_count, max_rate)
                and compute_binomial_p_value(count, row.image_count, max_rate, "greater") <= level
            )
        )
    ]


def list_undersampled_classes(result: ArmResult, max_rate: float) -> list[ClassResult]:
    """Return the classes whose rate is neither significantly below nor above `max_rate`."""
    test_count = max(1, len(list_testable_classes(result, max_rate)))
    return [
        row
        for row in list_partial_classes(result)
        if not is_below_limit(row.rate.count + row.open, row.image_count, max_rate)
        and not is_above_limit(row.rate.count, row.image_count, max_rate, test_count)
    ]
