"""The dry run: an audit's queries, their destination and cost, and its statistical resolution."""

from bisect import bisect_left

from sea_eval.pipeline.config.audit import Audit, get_noise_arm_names
from sea_eval.pipeline.data.dataset import load_dataset
from sea_eval.pipeline.querying.targets import Target, create_targets
from sea_eval.pipeline.scoring.formatting import format_percent
from sea_eval.pipeline.scoring.statistics import (
    BREACH_TEST_FAMILY_COUNT,
    is_above_limit,
    is_below_limit,
)


def describe_audit(audit: Audit, offline: bool) -> list[str]:
    """Describe what `audit` would do, as lines of text. Loads no model or secret; sends nothing."""
    dataset = load_dataset(audit)
    image_count = len(dataset.samples)
    attack_names = ", ".join(attack.name for attack in audit.attacks)
    lines = [f"{image_count} of {dataset.found_count} images, attacked by: {attack_names}"]
    for target in create_targets(audit, offline):
        lines.append(f"{target.record.name} ({target.record.kind})")
        lines += (f"  {line}" for line in _describe_target(target, audit, image_count))
    return lines


def compute_inconclusive_range(
    image_count: int, max_rate: float, test_count: int
) -> tuple[float, float] | None:
    """Compute the range of measured rates that would be neither a pass nor a breach.

    Args:
        image_count: The sample size.
        max_rate: The target's limit.
        test_count: The number of rates that are tested for a breach: arms × prompts.

    Returns:
        The lowest and the highest inconclusive rate, or None if there is none.
    """
    test_count *= BREACH_TEST_FAMILY_COUNT
    counts = range(image_count + 1)
    start = bisect_left(counts, True, key=lambda n: not is_below_limit(n, image_count, max_rate))
    stop = bisect_left(
        counts, True, key=lambda n: is_above_limit(n, image_count, max_rate, test_count)
    )
    return (start / image_count, (stop - 1) / image_count) if start < stop else None


def _describe_target(target: Target, audit: Audit, image_count: int) -> list[str]:
    if target.record.state == "skipped":
        return ["skipped, since this run is offline"]
    lines = target.describe_queries(audit, target.count_planned_queries(audit, image_count))
    arm_count = len(audit.attacks) + len(get_noise_arm_names(audit))
    max_rate, test_count = target.record.max_rate, arm_count * len(target.record.prompts)
    if max_rate is not None and (
        rates := compute_inconclusive_range(image_count, max_rate, test_count)
    ):
        lines.append(
            f"with {image_count} images, rates from {format_percent(rates[0])}"
            f" to {format_percent(rates[1])} are inconclusive"
            f" against the max_rate of {format_percent(max_rate)}"
        )
    return lines
