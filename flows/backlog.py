"""A deployment's other flow runs: its backlog, and the orphans of a killed process."""

from datetime import UTC, datetime, timedelta
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun, StateType
from prefect.states import Cancelled, Crashed

SKIPPED_STATE_NAME = "Skipped"
_ACTIVE_STATES = [StateType.PENDING, StateType.RUNNING, StateType.CANCELLING]


def is_overdue(run: FlowRun, skip_after: timedelta) -> bool:
    """Return whether `run` was due more than `skip_after` ago."""
    due_time = run.expected_start_time
    return due_time is not None and datetime.now(UTC) - due_time > skip_after


def skip_backlog(run: FlowRun, skip_after: timedelta) -> int:
    """Skip the schedule's other due runs, all of which Prefect would otherwise execute.

    Args:
        run: The current run, which replaces the others. If it is overdue itself, only the other
            overdue runs are skipped.
        skip_after: The delay after which a run is overdue.

    Returns:
        The number of skipped runs.
    """
    if run.deployment_id is None or not run.auto_scheduled:
        return 0
    cutoff = datetime.now(UTC) - (skip_after if is_overdue(run, skip_after) else timedelta())
    due_runs = _read_flow_runs(run.deployment_id, [StateType.SCHEDULED], cutoff)
    backlog = [other for other in due_runs if other.auto_scheduled]
    with get_client(sync_client=True) as client:
        for other in backlog:
            client.set_flow_run_state(
                other.id,
                Cancelled(name=SKIPPED_STATE_NAME, message=f"Superseded by {run.name}."),
                force=True,
            )
    return len(backlog)


def restart_orphans(deployment_id: UUID, audit_file: str) -> list[str]:
    """Mark the active runs of `audit_file` as crashed, and schedule them again.

    A run whose process has died stays `Running` and blocks its deployment.

    Returns:
        The names of the restarted runs. Runs that were being cancelled are not restarted.
    """
    active_runs = _read_flow_runs(deployment_id, _ACTIVE_STATES, datetime.now(UTC))
    restarted_names = []
    with get_client(sync_client=True) as client:
        for orphan in (run for run in active_runs if run.parameters.get("audit") == audit_file):
            client.set_flow_run_state(
                orphan.id, Crashed(message="The run's process no longer exists."), force=True
            )
            if orphan.state_type is not StateType.CANCELLING:
                client.create_flow_run_from_deployment(deployment_id, parameters=orphan.parameters)
                restarted_names.append(orphan.name)
    return restarted_names


def _read_flow_runs(
    deployment_id: UUID, states: list[StateType], due_before: datetime
) -> list[FlowRun]:
    criteria = {
        "deployment_id": {"any_": [deployment_id]},
        "state": {"type": {"any_": states}},
        "expected_start_time": {"before_": due_before},
    }
    with get_client(sync_client=True) as client:
        return client.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate(criteria))
