"""Formatting a study's results as display tables and as table.csv."""

from collections.abc import Iterable
from pathlib import Path

from sea_eval.pipeline.reporting.csv_report import open_csv_writer
from sea_eval.pipeline.reporting.tables import Table
from sea_eval.pipeline.studies.config import Study, StudyConfig
from sea_eval.pipeline.studies.resolution import resolve_cell_settings
from sea_eval.pipeline.studies.results import Estimate, Estimates, StudyResults


def build_tables(config: StudyConfig, results: StudyResults, title: str) -> list[Table]:
    """Build the table of cells, followed by the table of paired differences if there are any."""
    columns = _collect_columns(estimates for _, estimates in results.rows)
    rows = []
    for cell, estimates in results.rows:
        published = config.published.get_row(cell.name)
        texts = [_format_estimate(estimates.get(name), published.get(name)) for name in columns]
        ensemble_sizes = f"{len(cell.surrogates)}, {resolve_cell_settings(cell).per_step}"
        rows.append([*cell.labels, ensemble_sizes, *texts])
    axis_headings = [axis.capitalize() if len(axis) > 1 else axis for axis in config.grid]
    tables = [Table(title, [*axis_headings, "s, m", *columns], rows)]
    if columns := _collect_columns(results.differences.values()):
        rows = [
            [pair_name, *(_format_difference(estimates.get(name)) for name in columns)]
            for pair_name, estimates in results.differences.items()
        ]
        tables.append(Table("Paired differences", ["Cells", *columns], rows))
    return tables


def build_legend(config: StudyConfig, results: StudyResults) -> list[str]:
    """Return a note for each symbol that occurs in the tables."""
    notes = []
    if any(config.published.get_row(cell.name).keys() & row.keys() for cell, row in results.rows):
        notes.append("Square brackets contain the paper's values, for its models and hardware.")
    if any(estimate.white_box for _, row in results.rows for estimate in row.values()):
        notes.append("An asterisk marks a white-box target: one of the cell's surrogates.")
    return notes


def write_csv(path: Path, study: Study, results: StudyResults, *, is_partial: bool) -> None:
    """Write one CSV row per estimate, the paired differences included."""
    rows = {cell.name: estimates for cell, estimates in results.rows} | results.differences
    with open_csv_writer(path, "utf-8-sig") as write_row:
        write_row(
            ["cell", "column", "value", "low", "high", "paper", "white_box", "scale", "partial"]
        )
        for name, estimates in rows.items():
            for column, estimate in estimates.items():
                published = study.config.published.get_row(name).get(column)
                values = [estimate.value, *(estimate.interval or (None, None)), published]
                write_row([name, column, *values, estimate.white_box, study.scale, is_partial])


def _collect_columns(rows: Iterable[Estimates]) -> list[str]:
    """Return the column names of all `rows`, in the order of the longest row."""
    return list(dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row))


def _format_estimate(estimate: Estimate | None, published: float | None) -> str:
    suffix = "" if published is None else f" [{published}]"
    if estimate is None:
        return f"–{suffix}"
    marker = "*" if estimate.white_box else ""
    interval = " ({:.1f}–{:.1f})".format(*estimate.interval) if estimate.interval else ""
    return f"{estimate.value:.{estimate.decimals}f}{marker}{interval}{suffix}"


def _format_difference(estimate: Estimate | None) -> str:
    if estimate is None or estimate.interval is None:
        return f"{estimate.value:+.1f}" if estimate else "–"
    low, high = estimate.interval
    suffix = ", not significant" if low <= 0 <= high else ""
    return f"{estimate.value:+.1f} ({low:+.1f} to {high:+.1f}){suffix}"
