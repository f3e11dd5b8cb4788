"""The results of a study in one form for all measures, and confidence intervals of means."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from scipy.stats import sem, t

from sea_eval.pipeline.scoring.statistics import Interval, compute_wilson_interval
from sea_eval.pipeline.studies.grid import Cell

MEAN_COLUMN = "Mean"


@dataclass(frozen=True)
class Estimate:
    """One value in a study's table.

    Attributes:
        interval: The 95% confidence interval, in the unit of `value`.
        decimals: The number of decimal places to display.
        white_box: Whether the column's target is one of the cell's surrogates.
    """

    value: float
    interval: Interval | None = None
    decimals: int = 1
    white_box: bool = False


Estimates = dict[str, Estimate]  # by column


@dataclass(frozen=True)
class StudyResults:
    """The measurements of a study.

    Attributes:
        rows: Each cell with its estimates.
        default_plot_columns: The columns to plot unless the study sets `plot`.
        notes: Explanations that are printed below the table.
        differences: The paired differences, keyed by "first − second".
        target_columns: The columns that contain one target's success rate.
        stop_reasons: Why queries remain; empty if the study is complete.
    """

    rows: list[tuple[Cell, Estimates]]
    default_plot_columns: Sequence[str]
    notes: list[str]
    differences: dict[str, Estimates] = field(default_factory=dict)
    target_columns: Sequence[str] = ()
    stop_reasons: list[str] = field(default_factory=list)


def estimate_success_rate(fractions: Sequence[float]) -> Estimate:
    """Estimate the attack success rate, in percent.

    Args:
        fractions: For each image, the fraction of successes over its targets and seeds.
    """
    if set(fractions) <= {0, 1}:
        low, high = compute_wilson_interval(round(sum(fractions)), len(fractions))
        return Estimate(100 * fmean(fractions), (100 * low, 100 * high))
    return _estimate_mean(fractions, (0, 0, 1, 1), lower_bound=0)  # Agresti-Coull adjustment


def estimate_difference(differences: Sequence[float]) -> Estimate:
    """Estimate the paired difference of two success rates, in percentage points.

    Args:
        differences: For each image, the difference of its success fractions, in [-1, 1].
    """
    return _estimate_mean(differences, (-1, 1), lower_bound=-1)  # Bonett-Price adjustment


def _estimate_mean(
    values: Sequence[float], pseudo_observations: Sequence[float], lower_bound: float
) -> Estimate:
    """Compute a t interval. The pseudo-observations keep its width positive at zero variance."""
    mean, padded = fmean(values), [*values, *pseudo_observations]
    low, high = map(float, t.interval(0.95, len(padded) - 1, fmean(padded), sem(padded)))
    return Estimate(
        100 * mean, (100 * max(lower_bound, min(low, mean)), 100 * min(1, max(high, mean)))
    )
