"""`sea-eval history`, `compare` and `accept`: the commands that operate on stored runs."""

from dataclasses import replace
from operator import attrgetter
from pathlib import Path

from sea_eval.errors import InputError
from sea_eval.pipeline.reporting.trend import TrendPoint, extract_trend_points, read_report
from sea_eval.pipeline.scoring.regression import compare_runs, mark_regressions
from sea_eval.pipeline.scoring.results import BaselineChange, Verdict
from sea_eval.pipeline.scoring.scorer import ScoringOptions, score_run
from sea_eval.pipeline.storage.run_directory import (
    MANIFEST_FILE,
    lock_directory,
    open_stored_run,
    read_manifest,
)
from sea_eval.pipeline.storage.series import BASELINE_INDEX_PATH, Series

_REPORT_PATTERNS = ("report.json", "*/report.json", "*/*/report.json", "runs/*/*/report.json")
_get_sort_key = attrgetter("audit", "target", "prompt", "arm", "created")


def load_history(directory: Path) -> list[tuple[TrendPoint, bool]]:
    """Load the judged rates of all runs under `directory`.

    Returns:
        Each rate and whether its run is the target's baseline, sorted by target and time.

    Raises:
        InputError: No run under `directory` has a report.
    """
    report_paths = {path for pattern in _REPORT_PATTERNS for path in directory.glob(pattern)}
    rows = []
    for run_directory in sorted(path.parent for path in report_paths):
        if (run_directory / MANIFEST_FILE).exists() and (report := read_report(run_directory)):
            baselines = Series(run_directory.parent).read_baseline_index()
            rows += [
                (point, baselines.get(point.target) == run_directory.name)
                for point in extract_trend_points(replace(report, folder=str(run_directory)))
            ]
    if not rows:
        raise InputError(f"{directory} contains no run with a report; pass the runs directory")
    return sorted(rows, key=lambda row: _get_sort_key(row[0]))


def compare_run_directories(
    old_directory: Path, new_directory: Path
) -> tuple[Verdict, list[BaselineChange]]:
    """Compare each target between two runs, scoring both with the new run's configuration.

    Returns:
        The verdict and the change of each rate. The verdict is a breach if a rate increased
        significantly, and otherwise inconclusive if any rate cannot be compared.

    Raises:
        InputError: A directory is not a run directory.
    """
    with open_stored_run(old_directory) as old_run, open_stored_run(new_directory) as new_run:
        options = ScoringOptions(config := new_run.manifest.rules, use_baselines=False)
        rows = mark_regressions(
            [
                row
                for target in new_run.manifest.targets
                if target.state != "skipped"
                for row in compare_runs(old_run, new_run, target, config)
            ]
        )
        old_report, new_report = score_run(old_run, options), score_run(new_run, options)
    unsound_names = {
        target.name
        for target in old_report.targets + new_report.targets
        if target.verdict and not target.sound
    }
    obstacle = "the target is incomplete or faulty in one of the two runs"
    rows = [
        replace(row, obstacle=obstacle) if row.target in unsound_names and not row.rose else row
        for row in rows
    ]
    compared = {(row.target, row.prompt) for row in rows}
    obstacle = "the new run does not query this target and prompt"
    rows += [
        BaselineChange(row.target, row.prompt, row.arm, row.metric, old_directory.name, obstacle)
        for row in old_report.results
        if row.role == "attack" and (row.target, row.prompt) not in compared
    ]
    if any(row.rose for row in rows):
        return Verdict.BREACH, rows
    is_comparable = rows and not any(row.obstacle for row in rows)
    return Verdict.PASS if is_comparable else Verdict.INCONCLUSIVE, rows


def accept_baseline(run_directory: Path) -> tuple[Path, list[str], list[str]]:
    """Make a run the baseline of each target that is complete and not faulty in it.

    Returns:
        The series directory, the names of the accepted targets, and the names of the others.

    Raises:
        InputError: No target qualifies, or `run_directory` is locked or is not a run directory.
    """
    manifest = read_manifest(run_directory := run_directory.resolve())
    # A series that was moved is no longer at the path in the manifest.
    is_in_series = (run_directory.parent / BASELINE_INDEX_PATH).exists()
    series = Series(
        run_directory.parent if is_in_series else Path(manifest.settings["runs"], manifest.name)
    )
    with lock_directory(run_directory), open_stored_run(run_directory) as run:
        targets = score_run(run, ScoringOptions(use_baselines=False)).targets
        if not (accepted_names := [target.name for target in targets if target.sound]):
            raise InputError(
                f"{run_directory} cannot be a baseline, because every target in it is incomplete"
                " or faulty; see its report for the reasons"
            )
        series.set_baseline(run, accepted_names)
    return series.directory, accepted_names, [target.name for target in targets if not target.sound]
