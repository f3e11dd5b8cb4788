"""`sea-eval serve`: registering audits as deployments and running them on their schedules."""

import asyncio
import shlex
import shutil
import signal
import sysconfig
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import cast
from uuid import UUID

import httpx
from prefect.exceptions import TerminationSignal
from prefect.runner import Runner
from prefect.schedules import Cron, Interval, Schedule
from prefect.settings import get_current_settings
from prefect.types.entrypoint import EntrypointType

from sea_eval.errors import InputError
from sea_eval.evaluators.faults import truncate_message
from sea_eval.evaluators.redaction import redact_secrets
from sea_eval.flows.alerts import Notifier
from sea_eval.flows.audit import FLOW_NAME, audit_flow, restrict_deployments
from sea_eval.flows.backlog import restart_orphans
from sea_eval.flows.server import ServerAccess, open_prefect_server
from sea_eval.pipeline.config.audit import Audit
from sea_eval.pipeline.config.loader import load_audit
from sea_eval.pipeline.data.dataset import load_dataset
from sea_eval.pipeline.querying.targets import (
    connect_targets,
    create_targets,
    validate_query_limits,
)
from sea_eval.pipeline.storage.run_directory import is_locked, lock_directory
from sea_eval.pipeline.storage.series import get_series

_SCHEDULE_SLUG = "audit"  # without a slug, registering a deployment a second time fails


def serve_audits(files: Sequence[Path], port: int, print_line: Callable[[str], None]) -> None:
    """Serve audits as Prefect deployments until Ctrl-C or SIGTERM.

    Args:
        files: The audit files.
        port: The port of the local Prefect server, if no server is configured.
        print_line: Receives instructions and warnings for the user.

    Raises:
        InputError: An audit is invalid or is already being served, or the server is unavailable.
    """
    audits = []
    for file in files:
        try:
            audits.append(_load_servable_audit(file, print_line))
        except InputError as error:
            _notify_startup_failure(file, port, error)
            raise
    for name, count in Counter(audit.name for audit in audits).items():
        if count > 1:
            raise InputError(f"{count} audit files have the name {name!r}; make the names unique")
    names = [FLOW_NAME] if len(audits) == 1 else [audit.name for audit in audits]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt, TerminationSignal), ExitStack() as stack:
        for series in map(get_series, audits):
            series.directory.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lock_directory(series.directory))
        access = stack.enter_context(open_prefect_server(port))
        # One run at a time, because the audits share this machine's CPU or GPU.
        runner = Runner(limit=1, query_seconds=2)
        try:
            audit_files = {
                _register_deployment(runner, name, audit, print_line): str(audit.file)
                for name, audit in zip(names, audits, strict=True)
            }
        except httpx.HTTPError as error:
            raise _create_server_error(access.url, error) from None
        restrict_deployments(audit_files)
        for line in _format_instructions(access, names):
            print_line(line)
        asyncio.run(runner.start())


def _notify_startup_failure(file: Path, port: int, error: InputError) -> None:
    """Send the alert of an audit that has run before, since a restart may be unattended."""
    notifier = Notifier(file, offline=False)
    if notifier.load_saved_config():
        with suppress(InputError), open_prefect_server(port):  # stores the blocks and the events
            notifier.notify_crash(truncate_message(f"sea-eval serve did not start: {error}"))


def _create_server_error(url: str, error: httpx.HTTPError) -> InputError:
    if isinstance(error, httpx.HTTPStatusError) and error.response.status_code in (401, 403):
        problem = "refused the credential; set PREFECT_API_AUTH_STRING or PREFECT_API_KEY"
    else:
        problem = f"is unavailable ({redact_secrets(str(error))}); start it"
    return InputError(
        f"the Prefect server at {url} {problem}, or unset PREFECT_API_URL to start a local server"
    )


def _format_instructions(access: ServerAccess, names: Sequence[str]) -> list[str]:
    """Return the shell commands that start a run. They never contain the credential itself."""
    commands = [f"export PREFECT_API_URL={shlex.quote(access.url)} DO_NOT_TRACK=1"]
    if access.auth_file:
        quoted_path = shlex.quote(str(access.auth_file))
        commands.append(f'export PREFECT_API_AUTH_STRING="$(cat {quoted_path})"')
    elif get_current_settings().api.auth_string:
        commands.append("# Set PREFECT_API_AUTH_STRING to the credential that you configured.")
    for name in names:
        deployment_name = shlex.quote(f"{FLOW_NAME}/{name}")
        commands.append(f"{_find_prefect_command()} deployment run {deployment_name} --watch")
    heading = "Serving until Ctrl-C. To start a run, in another terminal:"
    return [heading, "", *(f"  {command}" for command in commands)]


def _load_servable_audit(file: Path, print_line: Callable[[str], None]) -> Audit:
    """Load an audit, and detect the errors that would otherwise fail an unattended run."""
    audit = load_audit(file)
    if not audit.targets:
        raise InputError(f"{file.name} has no [[targets]]; add one")
    Notifier(file, offline=False).validate_urls()
    image_count = len(load_dataset(audit).samples)
    hosted = [target for target in create_targets(audit, offline=False) if target.record.host]
    try:
        validate_query_limits(audit, hosted, image_count)
        with connect_targets(audit, hosted):
            pass
    except InputError as error:
        if audit.schedule:
            raise
        print_line(f"{file.name} can currently run only with --param offline=true: {error}")
    return audit


def _register_deployment(
    runner: Runner, name: str, audit: Audit, print_line: Callable[[str], None]
) -> UUID:
    """Register an audit with the server and `runner`, restart its orphans, and return its ID."""
    # `add_flow` runs this flow object, whereas `prefect.serve` would load the entrypoint and the
    # pull steps from the server, where an API client can replace them.
    deployment_id = cast(
        UUID,
        runner.add_flow(
            audit_flow,
            name,
            parameters={"audit": str(audit.file)},
            schedules=list(_build_schedules(audit)),
            concurrency_limit=1,
            entrypoint_type=EntrypointType.MODULE_PATH,
        ),
    )
    notifier = Notifier(Path(str(audit.file)), offline=False)
    notifier.save_config()
    # If the newest run is locked, its process is still executing.
    if not any(map(is_locked, get_series(audit).list_runs()[-1:])):
        for run_name in restart_orphans(deployment_id, str(audit.file)):
            print_line(message := f"The run {run_name} was interrupted and has been restarted.")
            notifier.notify_crash(message)
    return deployment_id


def _build_schedules(audit: Audit) -> list[Schedule]:
    if (schedule := audit.schedule) is None:
        return []
    if schedule.interval:
        return [Interval(schedule.interval, timezone=schedule.timezone, slug=_SCHEDULE_SLUG)]
    return [Cron(str(schedule.cron), timezone=schedule.timezone, slug=_SCHEDULE_SLUG)]


def _find_prefect_command() -> str:
    """Return `prefect`, or its full path if this environment's copy is not the one on PATH."""
    path = shutil.which("prefect", path=sysconfig.get_path("scripts"))
    return "prefect" if path in (None, shutil.which("prefect")) else shlex.quote(str(path))
