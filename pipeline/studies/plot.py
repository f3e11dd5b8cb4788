"""A study's plot: lines if an axis has numeric labels such as m=4, and bars otherwise."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sea_eval.pipeline.storage.atomic_io import replace_atomically
from sea_eval.pipeline.studies.config import StudyConfig
from sea_eval.pipeline.studies.results import MEAN_COLUMN, Estimate, StudyResults

_NUMERIC_LABEL_PATTERN = re.compile(r"[^=]+= *(\d+(?:\.\d+)?)")
_MAX_PANELS_PER_ROW = 4

_Panel = dict[str, dict[str, Estimate]]  # by series, then by label on the x axis


def write_plot(path: Path, config: StudyConfig, results: StudyResults, title: str) -> None:
    """Plot `results` and save the figure atomically as the PNG file `path`."""
    numeric_axes = [
        index
        for index, labels in enumerate(config.grid.values())
        if all(map(_NUMERIC_LABEL_PATTERN.fullmatch, labels))
    ]
    x_axis = numeric_axes[-1] if numeric_axes else max(0, len(config.grid) - 2)
    panels = _build_panels(results, config.plot or results.default_plot_columns, x_axis)
    column_count = max(1, min(_MAX_PANELS_PER_ROW, len(panels)))
    row_count = max(1, math.ceil(len(panels) / column_count))
    with matplotlib.rc_context({"text.parse_math": False}):  # a label may contain $
        figure = Figure(figsize=(3 + 4.5 * column_count, 0.5 + 4 * row_count), layout="constrained")
        figure.suptitle(title, wrap=True)
        for position, ((heading, column), panel) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(row_count, column_count, position)
            (_draw_lines if numeric_axes else _draw_bars)(axes, panel)
            y_label = "Attack success rate (%)" if column == MEAN_COLUMN else column
            axes.set(title=heading, xlabel=list(config.grid)[x_axis], ylabel=y_label)
            axes.update_datalim([(0, 0)], updatex=False)  # include zero in the y axis
            if len(panel) > 1:
                axes.legend(fontsize="small")
        with replace_atomically(path) as temporary_path:
            figure.savefig(temporary_path, format="png", dpi=120)


def _build_panels(
    results: StudyResults, columns: Sequence[str], x_axis: int
) -> dict[tuple[str, str], _Panel]:
    """Group estimates by heading and column. The last grid axis besides `x_axis` is the series."""
    panels: dict[tuple[str, str], _Panel] = defaultdict(lambda: defaultdict(dict))
    for column in columns:
        for cell, estimates in results.rows:
            labels = [label for index, label in enumerate(cell.labels) if index != x_axis]
            # With a single grid axis, the series are the targets and their mean.
            target_columns = results.target_columns if column == MEAN_COLUMN and not labels else ()
            for name in filter(estimates.__contains__, [*target_columns, column]):
                panel = panels[" / ".join(labels[:-1]), column]
                panel[labels[-1] if labels else name][cell.labels[x_axis]] = estimates[name]
    return panels


def _draw_lines(axes: Axes, panel: _Panel) -> None:
    ticks = set()
    for series, points in panel.items():
        estimates_by_x = {float(label.partition("=")[2]): point for label, point in points.items()}
        positions = sorted(estimates_by_x)
        values, errors = _split_estimates([estimates_by_x[position] for position in positions])
        axes.errorbar(positions, values, errors, marker="o", capsize=3, label=series)
        ticks.update(positions)
    axes.set_xticks(sorted(ticks))


def _draw_bars(axes: Axes, panel: _Panel) -> None:
    labels = list(dict.fromkeys(label for points in panel.values() for label in points))
    width = 0.8 / len(panel)
    for index, (series, points) in enumerate(panel.items()):
        positions = [labels.index(label) - 0.4 + width * (index + 0.5) for label in points]
        values, errors = _split_estimates(list(points.values()))
        axes.bar(positions, values, width, yerr=errors, capsize=2, label=series)
    axes.set_xticks(range(len(labels)), labels)


def _split_estimates(estimates: Sequence[Estimate]) -> tuple[list[float], list[list[float]]]:
    """Return the values, and their lower and upper error bars in Matplotlib's (2, N) layout."""
    return [estimate.value for estimate in estimates], [
        [
            abs(estimate.interval[bound] - estimate.value) if estimate.interval else math.nan
            for estimate in estimates
        ]
        for bound in (0, 1)
    ]
