"""The flow `sea-api-eval`."""

import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from uuid import UUID

from prefect import Flow, flow, get_run_logger
from prefect.artifacts import create_markdown_artifact
from prefect.client.schemas.objects import FlowRun, State
from prefect.context import FlowRunContext
from prefect.states import Cancelled, Completed, Failed

from sea_eval.errors import InputError
from sea_eval.evaluators.faults import truncate_message
from sea_eval.files import expand_user_path
from sea_eval.flows.alerts import Notifier
from sea_eval.flows.backlog import SKIPPED_STATE_NAME, is_overdue, skip_backlog
from sea_eval.flows.escaping import RunLogFilter
from sea_eval.flows.tasks import ArtifactProgress, PrefectBackend
from sea_eval.pipeline.config.audit import Audit
from sea_eval.pipeline.config.loader import load_audit
from sea_eval.pipeline.config.schedule import DEFAULT_SKIP_AFTER
from sea_eval.pipeline.reporting.tables import list_findings, render_markdown_summary
from sea_eval.pipeline.runner.audit_runner import run_audit
from sea_eval.pipeline.scoring.results import Report
from sea_eval.pipeline.storage.run_directory import RunMismatchError
from sea_eval.pipeline.storage.series import get_series
from sea_eval.text import sanitize_line

FLOW_NAME = "sea-api-eval"
# In the environment, which the runs inherit, because an API client can edit anything on the server.
_SERVED_FILES_VARIABLE = "SEA_EVAL_SERVED_FILES"

for _logger_name in ("prefect.flow_runs", "prefect.task_runs"):
    logging.getLogger(_logger_name).addFilter(RunLogFilter(FLOW_NAME))


def restrict_deployments(audit_files: Mapping[UUID, str]) -> None:
    """Allow each deployment only its own audit file, in this process and its subprocesses.

    Args:
        audit_files: The absolute path of each audit file, by deployment ID.
    """
    files = {str(deployment_id): file for deployment_id, file in audit_files.items()}
    os.environ[_SERVED_FILES_VARIABLE] = json.dumps(files)


def handle_crash(flow: Flow[..., Any], flow_run: FlowRun, state: State[Any]) -> None:
    """Send the alert for a flow run whose process died."""
    audit_file = _get_served_file(flow_run) or flow_run.parameters["audit"]
    notifier = Notifier(Path(audit_file), bool(flow_run.parameters.get("offline")))
    notifier.notify_crash(truncate_message(state.message or "The run was killed."))


# No retries: a breach is a failed state, and repeating the run would pay for its queries again.
@flow(name=FLOW_NAME, retries=0, persist_result=False, on_crashed=[handle_crash])
def audit_flow(
    audit: str,
    out: str | None = None,
    offline: bool = False,
    limit: int | None = None,
    targets: list[str] | str | None = None,
) -> State[Any]:
    """Craft images on public models, query the audit's targets, and compute their verdicts.

    Args:
        audit: The path of the audit file. Under `sea-eval serve`, any other file is refused.
        out: The run directory. By default a new one, or that of a recently interrupted run.
        offline: Query only the local targets, using cached weights.
        limit: The number of images to audit. Overrides `data.limit`.
        targets: The names of the targets to query, as a list or comma-separated. By default all.

    Returns:
        `Completed` with the report, `Breach`, `Inconclusive`, `Skipped`, or `Failed` on an error.
    """
    context = FlowRunContext.get()
    run = context.flow_run if context else None
    assert run is not None, "must be called as a flow"
    audit_file = _get_served_file(run) or audit
    notifier, logger = Notifier(Path(audit_file), offline), get_run_logger()
    try:
        if expand_user_path(audit).resolve() != expand_user_path(audit_file).resolve():
            raise InputError(
                f"this deployment runs only {audit_file}; to run audit={audit!r}, pass that file"
                " to `sea-eval serve`"
            )
        names = (
            [name.strip() for name in targets.split(",")] if isinstance(targets, str) else targets
        )
        config = load_audit(audit_file, limit=limit, targets=names)
        notifier.save_config()
        all_names = [
            target.name for target in (load_audit(audit_file) if names else config).targets
        ]
        if reason := _skip_overdue_runs(run, config, notifier):
            return Cancelled(name=SKIPPED_STATE_NAME, message=reason)
        report = _run_or_resume_audit(config, out, offline)
    except Exception as error:
        # Prefect would store the exception's text and chain, so return a redacted message instead.
        is_expected = isinstance(error, InputError | OSError)
        message = truncate_message(
            str(error) if is_expected else f"{type(error).__name__}: {error}"
        )
        logger.error("%s", message, exc_info=not is_expected)
        notifier.notify_crash(message)
        return Failed(message=sanitize_line(message))
    notifier.notify_report(report, all_names)
    for line in list_findings(report):
        logger.info("%s", line)
    markdown = "\n".join(map(sanitize_line, render_markdown_summary(report).split("\n")))
    create_markdown_artifact(markdown, description=f"Result of {report.name}")
    message = sanitize_line(f"{report.summary} Report: {Path(report.folder, 'report.html')}")
    if report.verdict.exit_status:
        return Failed(name=report.verdict.title(), message=message)
    return Completed(message=message, data=report)


def _get_served_file(run: FlowRun) -> str | None:
    """Return the audit file that `serve` registered for the deployment of `run`, if any."""
    files: dict[str, str] = json.loads(os.environ.get(_SERVED_FILES_VARIABLE, "{}"))
    return files.get(str(run.deployment_id))


def _skip_overdue_runs(run: FlowRun, audit: Audit, notifier: Notifier) -> str | None:
    """Skip the schedule's backlog. If the current run is overdue too, return the reason."""
    skip_after = audit.schedule.skip_after if audit.schedule else DEFAULT_SKIP_AFTER
    if skipped_count := skip_backlog(run, skip_after):
        notifier.notify_skip(f"A backlog of {skipped_count} scheduled runs was skipped.")
    if not is_overdue(run, skip_after):
        return None
    reason = f"The run due at {run.expected_start_time:%Y-%m-%d %H:%M %Z} was skipped as overdue."
    notifier.notify_skip(reason)
    return reason


def _run_or_resume_audit(audit: Audit, out: str | None, offline: bool) -> Report:
    def run_in_directory(directory: Path | None) -> Report:
        return run_audit(
            audit, directory, offline=offline, progress=ArtifactProgress(), backend=PrefectBackend()
        )

    if out:
        return run_in_directory(audit.directory / expand_user_path(out))
    if interrupted := get_series(audit).find_interrupted_run():
        try:
            return run_in_directory(interrupted)
        except RunMismatchError:
            get_run_logger().info("%s has different settings and is not resumed.", interrupted)
    return run_in_directory(None)
