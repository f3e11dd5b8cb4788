"""The frozen names of the flow, its tasks, states and events, and the keys of its alerts."""

from datetime import UTC, datetime, timedelta
from unittest import mock

import pytest
from prefect import get_client
from prefect.events.worker import EventsWorker
from prefect.flow_engine import run_flow
from prefect.states import Scheduled
from prefect.testing.utilities import prefect_test_harness

from sea_eval.flows.audit import audit_flow
from tests.contracts.support import read_json, replace_in_text_files

# For each outcome: an edit to the audit file, the flow run's delay in hours, and its final state.
OUTCOMES = {
    "measured": (("", ""), 0, "Completed"),
    "pass": (("kind = ", "max_rate = 0.97\nkind = "), 0, "Completed"),
    "breach": (("kind = ", "max_rate = 0.05\nkind = "), 0, "Breach"),
    "inconclusive": (("max_queries_per_month = 1000", "max_queries = 12"), 0, "Inconclusive"),
    "crash": (("steps = 4", "steps = 0"), 0, "Failed"),
    "skipped": (("", ""), 7, "Skipped"),
}


@pytest.fixture(scope="module")
def prefect_server():
    with prefect_test_harness(server_startup_timeout=180):
        yield


def test_flow_keeps_its_name():
    assert audit_flow.name == "sea-api-eval"


@pytest.mark.slow
@pytest.mark.usefixtures("prefect_server")
@pytest.mark.parametrize("outcome", OUTCOMES)
def test_outcome_keeps_its_state_event_and_alert_keys(copy_project, emulator, outcome):
    edit, delay_hours, expected_state = OUTCOMES[outcome]
    project = copy_project()
    replace_in_text_files(project, *edit)
    with (project / "series.toml").open("a", encoding="utf-8") as file:
        file.write(f'[alerts]\nwebhook = "http://{emulator.host}/webhook"\n')
    parameters = {"audit": str(project / "series.toml")}
    scheduled = Scheduled(scheduled_time=datetime.now(UTC) - timedelta(hours=delay_hours))
    with get_client(sync_client=True) as client:
        flow_run = client.create_flow_run(audit_flow, parameters=parameters, state=scheduled)

    with mock.patch.object(
        EventsWorker, "send", autospec=True, side_effect=EventsWorker.send
    ) as send_event:
        state = run_flow(audit_flow, flow_run, parameters, return_type="state")

    events = [call.args[1] for call in send_event.call_args_list]
    assert state.name == expected_state
    assert f"sea-eval.{outcome}" in {event.event for event in events}
    alert_state = read_json(project / "series" / "shop" / "alerted.json")
    assert {"verdicts", "trouble", "skipping"} <= set(alert_state)
    if outcome in ("measured", "pass"):  # a first result without a problem sends no alert
        tasks = (event.payload.get("task_run") for event in events)
        task_names = {task["name"].replace("-", " ").split()[0] for task in tasks if task}
        assert task_names == {"craft", "evaluate"}
    else:
        [alert] = emulator.alerts
        assert {"audit", "verdict", "targets", "text"} <= set(alert)
        assert alert["verdict"] == outcome
