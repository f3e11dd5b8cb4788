"""Read the reports of earlier runs, and store their judged rates in trend.json."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from sea_eval.errors import InputError
from sea_eval.pipeline.scoring.metrics import MetricName
from sea_eval.pipeline.scoring.results import Report, Verdict
from sea_eval.pipeline.scoring.statistics import Rate
from sea_eval.pipeline.storage.atomic_io import write_file

T = TypeVar("T")

TREND_FILE_NAME = "trend.json"
MAX_TREND_RUNS = 60


@dataclass(frozen=True)
class TrendPoint:
    """The judged rate of one attack in one run. Field names are the keys in trend.json."""

    audit: str
    run: str
    created: str
    target: str
    prompt: str
    arm: str
    metric: MetricName
    rate: Rate
    verdict: Verdict | None


REPORT_SCHEMA = TypeAdapter(Report)
_TREND_SCHEMA = TypeAdapter(list[TrendPoint])


def read_report(directory: Path) -> Report | None:
    """Read report.json from a run directory. Returns None if the run has not written it.

    Raises:
        InputError: The file is corrupt.
    """
    return _read_json(directory / "report.json", REPORT_SCHEMA, "rewrite it with `sea-eval report`")


def extract_trend_points(report: Report) -> list[TrendPoint]:
    """Return one point per target, prompt and attack of `report`."""
    verdicts = {target.name: target.verdict for target in report.targets}
    return [
        TrendPoint(
            audit=report.name,
            run=Path(report.folder).name,
            created=report.created,
            target=row.target,
            prompt=row.prompt,
            arm=row.arm,
            metric=row.metric,
            rate=row.judged,
            verdict=verdicts[row.target],
        )
        for row in report.results
        if row.role == "attack"
    ]


def write_trend(directory: Path, series_directories: Iterable[Path]) -> None:
    """Copy the rates of earlier runs into a run directory, so that it is self-contained.

    Args:
        directory: The current run's directory.
        series_directories: The run directories of the series, oldest first.
    """
    points: list[TrendPoint] = []
    earlier_directories = [path for path in series_directories if path.name < directory.name]
    for earlier_directory in earlier_directories[-MAX_TREND_RUNS:]:
        with suppress(InputError):  # a corrupt earlier report must not block this run's report
            points += (
                extract_trend_points(report) if (report := read_report(earlier_directory)) else ()
            )
    write_file(directory / TREND_FILE_NAME, _TREND_SCHEMA.dump_json(points))


def read_trend(directory: Path) -> list[TrendPoint]:
    """Read trend.json from a run directory. Returns an empty list if the file does not exist.

    Raises:
        InputError: The file is corrupt.
    """
    hint = "delete it to write the report without the trend"
    return _read_json(directory / TREND_FILE_NAME, _TREND_SCHEMA, hint) or []


def _read_json(path: Path, schema: TypeAdapter[T], hint: str) -> T | None:
    try:
        return schema.validate_json(path.read_bytes()) if path.exists() else None
    except ValidationError as error:
        raise InputError(f"{path} is corrupt; {hint}") from error
