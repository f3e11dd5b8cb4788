"""`audit_flow` in this process, against Prefect's test server."""

import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from prefect import get_client
from prefect.blocks.notifications import CustomWebhookNotificationBlock
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.exceptions import FailedRun
from prefect.flow_engine import run_flow
from prefect.logging.loggers import flow_run_logger
from prefect.settings import get_current_settings
from prefect.states import Scheduled
from prefect.testing.utilities import prefect_test_harness

from sea_eval import craft_audit
from sea_eval.flows.audit import audit_flow
from tests.helpers.audits import (
    build_attack_section,
    build_local_target,
    read_image_files,
    run_command,
    write_audit,
)
from tests.helpers.serving import serve_webhook

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def prefect_server():
    with prefect_test_harness(server_startup_timeout=180):
        yield


def test_breach_sets_state_and_notifies_block(tmp_path):
    with serve_webhook() as webhook:
        block = CustomWebhookNotificationBlock(
            name="x", url=webhook.url, json_data={"text": "{{body}}"}
        )
        block.save("ops")
        overrides = {
            "targets": [build_local_target(max_rate=0.3)],
            "alerts": {"block": "custom-webhook/ops"},
        }
        state = audit_flow(str(write_audit(tmp_path, **overrides)), return_state=True)
    assert (state.name, state.is_failed()) == ("Breach", True)
    assert "exceeds the limit" in webhook.received[0]["text"]


def test_unparsable_audit_file_alerts_without_traceback(tmp_path, caplog):
    with serve_webhook() as webhook:
        audit = write_audit(tmp_path, images=2, alerts={"webhook": webhook.url})
        audit_flow(str(audit))
        audit.write_text("note = unquoted", encoding="utf-8")
        with get_client(sync_client=True) as client:
            run = client.create_flow_run(audit_flow, parameters={"audit": str(audit)})
        with pytest.raises(FailedRun):  # called as a worker calls it
            run_flow(audit_flow, run, error_logger=flow_run_logger(run))
    assert "not valid TOML" in webhook.received[-1]["text"]
    assert ("not valid TOML" in caplog.text, "Traceback" in caplog.text) == (True, False)


def test_overdue_run_is_skipped_with_alert(tmp_path):
    with serve_webhook() as webhook:
        overrides = {"schedule": {"cron": "0 3 * * *"}, "alerts": {"webhook": webhook.url}}
        parameters = {"audit": str(write_audit(tmp_path, **overrides))}
        overdue_state = Scheduled(scheduled_time=datetime.now(UTC) - timedelta(hours=7))
        with get_client(sync_client=True) as client:
            run = client.create_flow_run(audit_flow, parameters=parameters, state=overdue_state)
        state = run_flow(audit_flow, run, parameters, return_type="state")
    assert (state.name, webhook.received[0]["verdict"]) == ("Skipped", "skipped")
    assert not list(tmp_path.glob("runs/shop/2*"))


def test_flow_crafts_on_dask_workers(tmp_path):
    overrides = {"images": 8, "shard_size": 2, "attacks": [build_attack_section(batch_size=1)]}
    expected = craft_audit(write_audit(tmp_path, **overrides), tmp_path / "inline")
    audit = write_audit(tmp_path, cluster={"workers": 2}, **overrides)
    assert audit_flow(str(audit), out="cluster").verdict == "measured"
    assert read_image_files(tmp_path / "cluster") == read_image_files(expected)


def test_example_prefect_yaml_deploys(tmp_path):
    shutil.copy(Path(__file__).parents[2] / "examples/prefect.yaml", tmp_path)
    environment = {"PREFECT_API_URL": get_current_settings().api.url, "PREFECT_HOME": str(tmp_path)}
    with get_client(sync_client=True) as client:
        # Through the client, because the CLI looks up worker types on the internet.
        client.create_work_pool(WorkPoolCreate(name="audits", type="process"))
        status, output = run_command(
            "--no-prompt", "deploy", "--all", program="prefect", cwd=tmp_path, env=environment
        )
        assert status == 0, output
        deployment = client.read_deployment_by_name("sea-api-eval/sea-api-eval")
    assert (deployment.work_pool_name, len(deployment.schedules)) == ("audits", 1)
