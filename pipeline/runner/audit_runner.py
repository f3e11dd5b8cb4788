"""The entry points `run_audit` and `craft_audit`."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from sea_eval.errors import InputError
from sea_eval.files import expand_user_path
from sea_eval.pipeline.config.audit import Audit
from sea_eval.pipeline.config.loader import load_audit
from sea_eval.pipeline.generation.image_cache import ImageCache
from sea_eval.pipeline.progress import Progress
from sea_eval.pipeline.reporting.trend import write_trend
from sea_eval.pipeline.reporting.writer import write_reports
from sea_eval.pipeline.runner.executor import ExecutionBackend
from sea_eval.pipeline.runner.preflight import OpenRun, open_run
from sea_eval.pipeline.runner.resume import pin_attack_settings
from sea_eval.pipeline.runner.shard_loop import process_shards
from sea_eval.pipeline.scoring.results import Report
from sea_eval.pipeline.storage.manifest import resolve_target_state
from sea_eval.pipeline.storage.run_directory import StoredRun, open_stored_run, write_manifest
from sea_eval.pipeline.storage.series import Series, get_series
from sea_eval.zoo.hub import set_hub_access

AuditSource = Audit | str | Path | Mapping[str, Any]

MAX_SOURCE_RUNS = 8  # how many recent runs of the series are searched for images to reuse


def run_audit(
    audit: AuditSource,
    out: str | Path | None = None,
    *,
    offline: bool = False,
    progress: Progress | None = None,
    backend: ExecutionBackend | None = None,
    reuse: Sequence[Path] = (),
) -> Report:
    """Run or resume an audit, and write its reports.

    Args:
        audit: The path of an audit file, its contents as a mapping, or a loaded audit.
        out: The run directory. An unfinished run there is resumed. By default a new run joins the
            audit's series: it reuses the images of earlier runs and is compared with the baseline.
        offline: Whether to skip hosted targets and the cluster, and use only cached weights.
        progress: Receives progress updates and warnings.
        backend: Executes crafting and querying.
        reuse: Further run directories to reuse images from.

    Returns:
        The report, which is also written to the run directory.

    Raises:
        InputError: The audit or its inputs are invalid, or `out` is locked or contains a finished
            or a different run.
        OSError: The run directory cannot be written. The run can be resumed.
    """
    audit, directory = _resolve_run(audit, out)
    if offline:
        audit = audit.model_copy(update={"cluster": None})  # workers would contact the model hub
    with (
        set_hub_access(not offline),
        open_run(audit, directory, offline=offline, query_targets=True) as opened,
    ):
        stop_reasons = _execute_run(opened, progress, backend, reuse) if opened.targets else {}
        return _finish_run(opened.run, stop_reasons, get_series(audit))


def craft_audit(
    audit: AuditSource, out: str | Path | None = None, *, progress: Progress | None = None
) -> Path:
    """Generate an audit's images without querying any target.

    Args:
        audit: The path of an audit file, its contents as a mapping, or a loaded audit.
        out: The run directory. By default, a new one in the audit's series.
        progress: Receives progress updates.

    Returns:
        The run directory, in which `run_audit` can continue.

    Raises:
        InputError: The audit or its inputs are invalid, or `out` cannot be used.
        OSError: The run directory cannot be written.
    """
    audit, directory = _resolve_run(audit, out)
    with open_run(audit, directory, offline=False, query_targets=False) as opened:
        _execute_run(opened, progress, None, ())
    return directory


def _resolve_run(source: AuditSource, out: str | Path | None) -> tuple[Audit, Path]:
    """Return the audit with its attack settings pinned, and the run directory."""
    audit = source if isinstance(source, Audit) else load_audit(source)
    series = get_series(audit)
    path = expand_user_path(out).resolve() if out else series.choose_run_directory()
    if path in series and not path.exists() and path.name in series.read_baseline_index().values():
        raise InputError(f"{path.name} is the name of a baseline; omit --out to start a new run")
    return pin_attack_settings(audit, path), path


def _execute_run(
    opened: OpenRun,
    progress: Progress | None,
    backend: ExecutionBackend | None,
    reuse: Sequence[Path],
) -> dict[str, str]:
    """Open the runs to reuse images from, process all shards, and return the stop reasons."""
    run, series, progress = opened.run, get_series(opened.audit), progress or Progress()
    recent_runs = series.list_runs()[::-1][:MAX_SOURCE_RUNS] if run.directory in series else []
    with ExitStack() as stack:
        source_runs = []
        for directory in (path for path in (*reuse, *recent_runs) if path != run.directory):
            with suppress(InputError, OSError):  # skip a corrupt run
                source_run = stack.enter_context(open_stored_run(directory))
                # SQLite reads the file only at the first query.
                source_run.database.find_variant("")
                source_runs.append(source_run)
        cache = ImageCache(run, opened.audit, opened.samples, opened.arms, source_runs, progress)
        return process_shards(opened, cache, backend or ExecutionBackend(), progress)


def _finish_run(run: StoredRun, stop_reasons: Mapping[str, str], series: Series) -> Report:
    """Write the reports, save the targets' states, and set the series' first baselines."""
    run = run.replace_targets(
        resolve_target_state(
            target,
            is_complete=run.is_complete(target),
            stop_reason=stop_reasons.get(target.name),
        )
        for target in run.manifest.targets
    )
    if run.directory in series:
        write_trend(run.directory, series.list_runs())
    report = write_reports(run)
    # Saved only after the reports: a run that is killed earlier resumes and writes them.
    targets = [
        resolve_target_state(target, is_conclusive=target_report.is_conclusive)
        for target, target_report in zip(run.manifest.targets, report.targets, strict=True)
    ]
    write_manifest(run.directory, replace(run.manifest, targets=targets, ended=True))
    if run.directory in series:
        baselines = series.read_baseline_index()
        if names := [row.name for row in report.targets if row.sound and row.name not in baselines]:
            series.set_baseline(run, names)
    return report
