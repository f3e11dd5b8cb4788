"""Build the text tables shared by the terminal, summary.md and Prefect artifacts."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sea_eval.pipeline.reporting.trend import TrendPoint
from sea_eval.pipeline.scoring.formatting import (
    format_baseline_change,
    format_class_rates,
    format_difference,
    format_missing_counts,
    format_rate,
    format_subject,
)
from sea_eval.pipeline.scoring.metrics import METRICS
from sea_eval.pipeline.scoring.results import ArmResult, BaselineChange, Report

_RATE_HEADING = "Attack success rate (count; 95% CI)"
_MARKDOWN_SYNTAX = r"[\\`*_\[\]<>|&~#$@!]|(?<=\w):(?=//)|(?<=www)\."  # including autolinks


@dataclass(frozen=True)
class Table:
    """A titled table of unescaped text. Each row has one cell per heading."""

    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]

    def drop_empty_columns(self) -> "Table":
        """Return a copy without the columns whose cells are all empty."""
        indices = [i for i in range(len(self.headings)) if any(row[i] for row in self.rows)]
        rows = [[row[i] for i in indices] for row in self.rows]
        return Table(self.title, [self.headings[i] for i in indices], rows)

    def render_markdown(self) -> str:
        """Render the title and the non-empty columns, with all text escaped."""
        table = self.drop_empty_columns()
        rows = [table.headings, ["---"] * len(table.headings), *table.rows]
        body = "\n".join(f"| {' | '.join(map(escape_markdown, row))} |" for row in rows)
        return f"### {escape_markdown(self.title)}\n\n{body}\n"


def escape_markdown(text: str) -> str:
    """Collapse `text` to one line and escape its Markdown syntax."""
    return re.sub(_MARKDOWN_SYNTAX, r"\\\g<0>", " ".join(text.split()))


def build_report_tables(report: Report) -> list[Table]:
    """Build the tables of rates, differences and baseline changes, omitting empty ones."""
    rate_rows = [row for result in report.results for row in _build_rate_rows(result)]
    difference_rows = [
        [
            format_subject(row.target, row.prompt),
            f"{row.first} − {row.second}",
            format_difference(row.paired),
        ]
        for row in report.comparisons
    ]
    class_rows = [
        [
            format_subject(result.target, result.prompt),
            result.arm,
            format_class_rates(result.classes),
        ]
        for result in report.results
        if result.role == "attack" and len(result.classes) > 1
    ]
    tables = [
        Table("Rates", ["Target", "Arm", "Metric", _RATE_HEADING, "Excluded"], rate_rows),
        Table(
            "Rates by source class",
            ["Target", "Attack", "Successes, highest rate first"],
            class_rows,
        ),
        Table(
            "Paired differences",
            ["Target", "Arms", "Difference in attack success rate (95% CI)"],
            difference_rows,
        ),
        build_changes_table(report.changes, "Comparison with the baseline"),
    ]
    return [table for table in tables if table.rows]


def _build_rate_rows(result: ArmResult) -> Iterator[list[str]]:
    """Yield a row per metric of an attack, or for the primary and judged metrics of a control."""
    target, missing_counts = (
        format_subject(result.target, result.prompt),
        format_missing_counts(result),
    )
    arm = f"{result.arm} (white-box)" if result.white_box else result.arm
    for index, (metric, rate) in enumerate(result.rates.items()):
        cells = [METRICS[metric].display_name, format_rate(rate)]
        if index == 0:
            yield [target, arm, *cells, missing_counts]
        elif result.role == "attack" or metric == result.metric:
            yield ["", "", *cells, ""]


def build_changes_table(baseline_changes: Sequence[BaselineChange], title: str) -> Table:
    """Build a table with one row per comparison with an earlier run."""
    return Table(
        title,
        ["Target", "Attack", "Attack success rate", "p", "Clean predictions changed"],
        [
            [
                format_subject(row.target, row.prompt),
                row.arm,
                format_baseline_change(row),
                "" if row.p_rise is None else f"{row.p_rise:.2g}",
                f"{drift.count} of {drift.total}" if (drift := row.clean_changed) else "",
            ]
            for row in baseline_changes
        ],
    )


def build_history_tables(points: Sequence[tuple[TrendPoint, bool]]) -> list[Table]:
    """Build one table per audit, target and prompt.

    Args:
        points: Each trend point, and whether its run is the target's baseline.
    """
    rows_by_title = defaultdict(list)
    for point, is_baseline in points:
        rows_by_title[f"{point.audit}: {format_subject(point.target, point.prompt)}"].append(
            [
                point.arm,
                point.run,
                METRICS[point.metric].display_name,
                format_rate(point.rate),
                point.verdict or "",
                "baseline" if is_baseline else "",
            ]
        )
    headings = ["Attack", "Run", "Metric", _RATE_HEADING, "Verdict", ""]
    return [Table(title, headings, rows) for title, rows in rows_by_title.items()]


def list_findings(report: Report) -> list[str]:
    """Return one line per target with its verdict and reasons, followed by the report's notes."""
    return [
        f"{target.name}: {target.verdict or 'skipped'}. {' '.join(target.reasons)}"
        for target in report.targets
    ] + report.notes


def render_markdown_summary(report: Report) -> str:
    """Render the content of summary.md."""
    return "\n".join(
        [
            f"## {escape_markdown(report.name)}: {report.verdict}\n",
            f"{escape_markdown(report.summary)}\n",
            "".join(f"- {escape_markdown(line)}\n" for line in list_findings(report)),
            *(table.render_markdown() for table in build_report_tables(report)),
        ]
    )
