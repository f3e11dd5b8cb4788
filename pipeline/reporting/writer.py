"""Score a run and write its report files. No target is queried."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from sea_eval.evaluators.adapter import TargetSettings
from sea_eval.pipeline.config.scoring import ScoringConfig
from sea_eval.pipeline.reporting.csv_report import open_responses_csv, write_results_csv
from sea_eval.pipeline.reporting.gallery import Gallery
from sea_eval.pipeline.reporting.html_report import render_html_report
from sea_eval.pipeline.reporting.tables import render_markdown_summary
from sea_eval.pipeline.reporting.trend import REPORT_SCHEMA
from sea_eval.pipeline.scoring.metrics import validate_metric_name
from sea_eval.pipeline.scoring.results import Report
from sea_eval.pipeline.scoring.scorer import ScoringOptions, score_run
from sea_eval.pipeline.storage.atomic_io import write_file
from sea_eval.pipeline.storage.run_directory import (
    StoredRun,
    lock_directory,
    open_stored_run,
    read_manifest,
)
from sea_eval.settings import validate_settings

RESCORED_DIRECTORY = "rescored"


def write_reports(run: StoredRun, options: ScoringOptions | None = None) -> Report:
    """Score `run`, and write answers.csv, results.csv, summary.md, report.html and report.json.

    Args:
        run: The run to report. The caller holds the lock on its directory.
        options: Overrides of the run's settings. If given, the files are written to the
            subdirectory `RESCORED_DIRECTORY`, so that the run's original reports are preserved.

    Returns:
        The report, whose `folder` is the directory that contains the files.
    """
    output_directory = run.directory / RESCORED_DIRECTORY if options else run.directory
    output_directory.mkdir(exist_ok=True)
    gallery = Gallery(options.apply_overrides(run) if options else run)
    with open_responses_csv(output_directory / "answers.csv") as write_outcome:
        report = score_run(run, options, [gallery.add_outcome, write_outcome])
    report = replace(report, folder=str(output_directory))
    write_results_csv(output_directory / "results.csv", report.results)
    for file_name, content in (
        ("summary.md", render_markdown_summary(report).encode()),
        ("report.html", render_html_report(run, report, gallery.build_cards()).encode()),
        ("report.json", REPORT_SCHEMA.dump_json(report, indent=1)),
    ):
        write_file(output_directory / file_name, content)
    return report


def rescore(
    folder: str | Path,
    *,
    max_rate: float | None = None,
    metric: str | None = None,
    semantic_model: str | None = None,
    label_threshold: float | None = None,
    description_threshold: float | None = None,
) -> Report:
    """Score a run's stored responses again and write its reports, without querying any target.

    Each keyword argument overrides the run's stored setting. With any override, the reports are
    written to the subdirectory `rescored/`; otherwise they replace the run's reports.

    Args:
        folder: The run directory.
        max_rate: The limit for every target, at least 0 and below 1.
        metric: The judged metric for every target.
        semantic_model: The Hugging Face name or the directory of the embedding model.
        label_threshold: The minimum similarity of equivalent labels, above 0 and at most 1.
        description_threshold: The minimum similarity of equivalent descriptions.

    Returns:
        The report, whose `folder` is the directory that contains the files.

    Raises:
        InputError: An argument is invalid, or `folder` is not a run directory or is locked.
    """
    directory = Path(folder).resolve()
    target_overrides = _drop_unset(max_rate=max_rate, metric=metric)
    validate_settings(TargetSettings, {"name": "any", "kind": "any"} | target_overrides, directory)
    if metric is not None:
        validate_metric_name(metric)
    config_overrides = _drop_unset(
        semantic_model=semantic_model,
        label_threshold=label_threshold,
        description_threshold=description_threshold,
    )
    config = validate_settings(
        ScoringConfig, read_manifest(directory).rules.model_dump() | config_overrides, directory
    )
    overrides = ", ".join(
        f"{key} = {value}" for key, value in (target_overrides | config_overrides).items()
    )
    options = ScoringOptions(
        config, max_rate, metric, notes=(f"Rescored with {overrides}, overriding the audit file.",)
    )
    with lock_directory(directory), open_stored_run(directory) as run:
        return write_reports(run, options if overrides else None)


def _drop_unset(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
