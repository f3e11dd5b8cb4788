"""Terminal output. User-supplied text is never interpreted as markup or as control sequences."""

import shlex
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from rich import box
from rich import progress as rich_progress
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from sea_eval.pipeline.progress import Progress
from sea_eval.text import sanitize_line

if TYPE_CHECKING:
    from sea_eval.pipeline.reporting.tables import Table
    from sea_eval.pipeline.scoring.results import Report

_VERDICT_COLOURS = {"breach": "red", "inconclusive": "yellow", "pass": "green", "measured": "blue"}
_PROGRESS_LOG_INTERVAL_SECONDS = 30.0  # applies when standard error is not a terminal


def print_lines(*lines: str, stderr: bool = False, style: str = "") -> None:
    """Print `lines` without wrapping them, so that paths and commands can be copied intact.

    Args:
        lines: Plain text. Each is printed as one line, even if it contains a line break.
        stderr: Whether to print to standard error instead of standard output.
        style: A Rich style, such as "bold red".
    """
    for line in lines:
        Console(stderr=stderr).print(_sanitize_text(line, style), soft_wrap=True)


def print_tables(*tables: "Table") -> None:
    """Print `tables` to standard output, omitting their empty columns."""
    console = Console()
    console.width = console.width if console.is_terminal else 200
    for table in (full_table.drop_empty_columns() for full_table in tables):
        title = _sanitize_text(table.title)
        rich_table = RichTable(title=title, title_justify="left", box=box.SIMPLE_HEAD)
        for heading in table.headings:
            rich_table.add_column(_sanitize_text(heading), overflow="fold")
        for row in table.rows:
            rich_table.add_row(*map(_sanitize_text, row))
        console.print(rich_table)


def print_report(report: "Report") -> None:
    """Print a report's tables, findings and verdict, and the path of its HTML file."""
    from sea_eval.pipeline.reporting.tables import build_report_tables, list_findings

    print_tables(*build_report_tables(report))
    print_lines(*list_findings(report))
    style = f"bold {_VERDICT_COLOURS[report.verdict]}"
    print_lines("", f"{report.verdict.upper()}: {report.summary}", style=style)
    print_lines(f"Report: {Path(report.folder, 'report.html')}")


def format_command(*arguments: str | Path) -> str:
    """Return an indented, shell-quoted `sea-eval` command line with `arguments`."""
    return f"  {shlex.join(['sea-eval', *map(str, arguments)])}"


def print_resume_hint(*arguments: str | Path) -> None:
    """Print that a run is incomplete, and that the command with `arguments` resumes it."""
    print_lines("The run is incomplete. To resume:", format_command(*arguments))


class _TerminalProgress(Progress):
    """Shows one progress bar per step, or periodic log lines if there is no terminal."""

    def __init__(self, display: rich_progress.Progress) -> None:
        self._display = display
        self._task_ids: dict[str, rich_progress.TaskID] = {}
        self._last_log_times: dict[str, float] = {}
        self._lock = threading.Lock()

    def report_progress(self, step: str, completed: float, total: int) -> None:
        with self._lock:
            if step not in self._task_ids:
                description = _sanitize_text(step).plain
                self._task_ids[step] = self._display.add_task(description, completed=int(completed))
            self._display.update(self._task_ids[step], completed=completed, total=total)
            now = time.monotonic()
            elapsed_seconds = now - self._last_log_times.setdefault(step, now)
            if self._display.disable and elapsed_seconds > _PROGRESS_LOG_INTERVAL_SECONDS:
                self._last_log_times[step] = now
                remaining_seconds = self._display.tasks[self._task_ids[step]].time_remaining
                estimate = f", about {remaining_seconds:.0f} s left" if remaining_seconds else ""
                self.report_message(f"{step}: {int(completed)}/{total}{estimate}")

    def report_message(self, message: str) -> None:
        self._display.console.print(_sanitize_text(message), soft_wrap=True)


@contextmanager
def monitor_run(*arguments: str | Path) -> Iterator[Progress]:
    """Show a run's progress on standard error, and print how to resume it if it is interrupted.

    Args:
        arguments: The command-line arguments that resume the run.

    Yields:
        The progress callbacks to pass to the run.

    Raises:
        SystemExit: With status 130 after Ctrl-C or SIGTERM, or 1 after an `OSError` such as a
            full disk.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    console = Console(stderr=True)
    try:
        with rich_progress.Progress(
            rich_progress.TextColumn("{task.description}", markup=False),
            rich_progress.BarColumn(),
            rich_progress.MofNCompleteColumn(),
            rich_progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=console,
            disable=not console.is_terminal,
            refresh_per_second=2,
            speed_estimate_period=3600,  # steps alternate, so each is idle for long periods
        ) as display:
            yield _TerminalProgress(display)
    except (KeyboardInterrupt, OSError) as error:
        cause = f"Error: {error}" if isinstance(error, OSError) else "Interrupted"
        print_lines(
            f"{cause}. Completed work is saved. To resume:", format_command(*arguments), stderr=True
        )
        raise SystemExit(1 if isinstance(error, OSError) else 130) from None


def _sanitize_text(text: str, style: str = "") -> Text:
    """Return `text` as one line, without markup or control characters."""
    return Text(sanitize_line(text), style)
