"""The limits on the queries sent to a hosted target, per run and per month."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock

from sea_eval.errors import InputError
from sea_eval.evaluators.hosted import HostedAdapter
from sea_eval.pipeline.storage.atomic_io import replace_atomically
from sea_eval.pipeline.storage.database import RunDatabase
from sea_eval.pipeline.storage.run_directory import count_sent_queries
from sea_eval.pipeline.storage.series import Series

MAX_PAID_QUERIES_WITHOUT_LIMIT = 1000
# A failed batch counts in full. With this many batches and a 30% error rate, one run in 1,000
# reaches the default query limit.
MIN_BATCH_COUNT = 24
LEDGER_FILE_NAME = "ledger.sqlite"
# SQLITE_ERROR is reported for a missing table.
_DAMAGED_FILE_ERRORS = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR")


def resolve_query_limit(adapter: HostedAdapter[Any], planned_count: int) -> int:
    """Return the target's `max_queries`, which defaults to twice `planned_count`.

    Raises:
        InputError: A large number of paid queries is planned without `max_queries`.
    """
    query_limit: int | None = adapter.settings.max_queries
    if query_limit is None and adapter.is_paid and planned_count > MAX_PAID_QUERIES_WITHOUT_LIMIT:
        raise InputError(
            f"target {adapter.settings.name!r} would receive {planned_count} paid queries; above"
            f" {MAX_PAID_QUERIES_WITHOUT_LIMIT}, set max_queries to the number you will pay for"
        )
    return query_limit or 2 * planned_count


def choose_batch_size(adapter: HostedAdapter[Any], planned_count: int) -> int:
    """Return the largest supported batch size that gives at least `MIN_BATCH_COUNT` batches."""
    return max(1, min(adapter.batch_size, planned_count // MIN_BATCH_COUNT))


def count_monthly_queries(series: Series, target_name: str) -> int:
    """Count the queries that the runs of `series` sent to a target in this UTC month."""
    if not series.directory.exists():
        return 0
    with _open_ledger(series, target_name, _get_current_month()) as (_, sent_count):
        return sent_count


class Budget:
    """Counts each query on disk before it is sent, so that a killed process loses no count."""

    def __init__(
        self, database: RunDatabase, adapter: HostedAdapter[Any], planned_count: int, series: Series
    ) -> None:
        self._database, self._series, self._settings = database, series, adapter.settings
        self._run_limit = resolve_query_limit(adapter, planned_count)

    def reserve_queries(self, query_count: int) -> str | None:
        """Count `query_count` queries as sent, unless they would exceed a limit.

        Returns:
            None on success. Otherwise the limit that was reached, and the fix.
        """
        name, monthly_limit = self._settings.name, self._settings.max_queries_per_month
        if monthly_limit is None:
            return self._reserve_in_run(query_count)
        self._series.directory.mkdir(parents=True, exist_ok=True)
        month = _get_current_month()  # once, or a new month could inherit the previous count
        with _open_ledger(self._series, name, month) as (ledger, sent_count):
            if sent_count + query_count > monthly_limit:
                return (
                    f"the limit max_queries_per_month = {monthly_limit} is reached; increase it"
                    " or wait for the next month"
                )
            if not (stop_reason := self._reserve_in_run(query_count)):
                row = (name, month, sent_count + query_count)
                ledger.execute("REPLACE INTO months VALUES (?, ?, ?)", row)
            return stop_reason

    def _reserve_in_run(self, query_count: int) -> str | None:
        fits = self._database.reserve_queries(self._settings.name, query_count, self._run_limit)
        return (
            None if fits else f"the limit max_queries = {self._run_limit} is reached; increase it"
        )


@contextmanager
def _open_ledger(
    series: Series, target_name: str, month: str
) -> Iterator[tuple[sqlite3.Connection, int]]:
    """Lock the ledger against other runs, and yield it with the target's count for `month`.

    Raises:
        InputError: The ledger, or a run that it must count, is damaged.
        OSError: The ledger cannot be written.
    """
    path = series.directory / LEDGER_FILE_NAME
    try:
        if not path.exists():
            _create_ledger(path)
        with closing(sqlite3.connect(path, timeout=60)) as ledger, ledger:
            ledger.execute("BEGIN IMMEDIATE")
            # A damaged index would hide the row without an error.
            if (problem := ledger.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
                raise _build_damaged_ledger_error(path, problem)
            sql = "SELECT sent FROM months WHERE target = ? AND month = ?"
            row = ledger.execute(sql, (target_name, month)).fetchone()
            yield ledger, row[0] if row else _count_queries_in_runs(series, target_name, month)
    except sqlite3.DatabaseError as error:
        if getattr(error, "sqlite_errorname", "").startswith(_DAMAGED_FILE_ERRORS):
            raise _build_damaged_ledger_error(path, str(error)) from error
        raise OSError(f"{path}: {error}") from error


def _create_ledger(path: Path) -> None:
    """Create the ledger atomically, so that a file without its table is known to be damaged."""
    with FileLock(path.with_name(f".{path.name}.lock")):
        if not path.exists():
            with replace_atomically(path) as new_path, closing(sqlite3.connect(new_path)) as ledger:
                ledger.execute("CREATE TABLE months (target, month, sent, UNIQUE (target, month))")


def _build_damaged_ledger_error(path: Path, problem: str) -> InputError:
    return InputError(
        f"{path} is damaged ({problem}), so max_queries_per_month cannot be enforced; restore it,"
        f" or delete it to recount the runs in {path.parent}, and subtract this month's other"
        " queries (of `check`, --out and deleted runs) from the limit"
    )


def _count_queries_in_runs(series: Series, target_name: str, month: str) -> int:
    """Count the queries of the runs in `month` that predate the monthly limit."""
    directories = (path for path in series.list_runs() if path.name.startswith(month))
    return sum(count_sent_queries(directory, target_name) for directory in directories)


def _get_current_month() -> str:
    return f"{datetime.now(UTC):%Y%m}"
