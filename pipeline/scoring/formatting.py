"""Format statistics as text for the terminal, the verdict reasons and the reports."""

from collections.abc import Sequence

from sea_eval.pipeline.scoring.predictions import MISSING_REASONS
from sea_eval.pipeline.scoring.results import ArmResult, BaselineChange, ClassResult
from sea_eval.pipeline.scoring.statistics import PairedDifference, Rate

MAX_LISTED_CLASSES = 10
MAX_CLASS_NAME_CHARACTERS = 80


def format_percent(fraction: float) -> str:
    """Format a fraction with at most one decimal: 0.305 gives "30.5%", and 0.3 gives "30%"."""
    return f"{100 * fraction:.1f}".removesuffix(".0") + "%"


def format_duration(seconds: float) -> str:
    """Format a duration in seconds, minutes or hours, depending on its magnitude."""
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def format_rate(rate: Rate | None) -> str:
    """Format a rate with its counts and interval, as in "39% (39/100; 30.0–48.8)"."""
    if rate is None or rate.rate is None or rate.interval is None:
        return "–"
    low, high = rate.interval
    return (
        f"{format_percent(rate.rate)} ({rate.count}/{rate.total}; {100 * low:.1f}–{100 * high:.1f})"
    )


def format_class_rates(classes: Sequence[ClassResult]) -> str:
    """Format the first `MAX_LISTED_CLASSES` classes, as in "'cat' 3/4, 'dog' 0/2 (1 missing)"."""
    omitted_count = len(classes) - MAX_LISTED_CLASSES
    return ", ".join(
        f"{row.name[:MAX_CLASS_NAME_CHARACTERS]!r} {row.rate.count}/{row.rate.total}"
        + (f" ({row.open} missing)" if row.open else "")
        for row in classes[:MAX_LISTED_CLASSES]
    ) + (f" and {omitted_count} more in report.json" if omitted_count > 0 else "")


def format_difference(paired: PairedDifference) -> str:
    """Format a difference in percentage points. It is not significant if its interval has 0."""
    low, high = paired.interval
    p_value = "p < 0.001" if paired.p_value < 0.001 else f"p = {paired.p_value:.3f}"
    return (
        f"{100 * paired.difference:+.1f} points ({100 * low:+.1f} to {100 * high:+.1f}; {p_value})"
        + (", not significant" if low <= 0 <= high else "")
    )


def format_missing_counts(result: ArmResult) -> str:
    """Format the non-zero counts of excluded images, as in "2 refused, 1 failed"."""
    return ", ".join(
        f"{count} {reason}" for reason in MISSING_REASONS if (count := getattr(result, reason))
    )


def format_baseline_change(change: BaselineChange) -> str:
    """Format a comparison with an earlier run, as a predicate whose subject is the rate."""
    if change.obstacle:
        return f"cannot be compared with {change.against}: {change.obstacle}"
    return (
        f"{'increased' if change.rose else 'did not increase'} significantly since"
        f" {change.against}: from {format_rate(change.before)} to {format_rate(change.now)}"
    )


def format_subject(name: str, prompt_name: str) -> str:
    """Format the name of a target or arm, followed by `prompt_name` unless that is empty."""
    return f"{name} ({prompt_name})" if prompt_name else name
