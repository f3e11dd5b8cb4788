"""`sea-eval serve` and the `prefect` command, against a real server."""

import stat
import time
from collections import Counter

import httpx
import pytest

from sea_eval import run_audit
from sea_eval.pipeline.reporting.trend import read_report
from tests.helpers.audits import (
    build_attack_section,
    build_local_target,
    read_image_files,
    write_audit,
)
from tests.helpers.classifiers import create_robust_classifier
from tests.helpers.emulators.server import rank_colours
from tests.helpers.emulators.services import BaiduEmulator, HttpEmulator
from tests.helpers.polling import wait_until
from tests.helpers.serving import ServeProcess, serve_webhook

pytestmark = pytest.mark.slow


def read_prefect_files(directory):
    files = [*(directory / "prefect-home").glob("*.*"), directory / "serve.log"]
    assert any(path.name == "prefect.db" for path in files)
    return b"".join(path.read_bytes() for path in files)


def test_deployment_matches_direct_run(tmp_path, start_emulator, monkeypatch):
    (tmp_path / "flows").mkdir()
    for file_name in ("flows/__init__.py", "pipeline.py"):
        (tmp_path / file_name).write_text(
            "raise ImportError('user module was imported')", encoding="utf-8"
        )
    monkeypatch.setenv("PREFECT_LOGGING_LEVEL", "DEBUG")
    service = start_emulator(BaiduEmulator(fault_rate=0.2, fault_kinds=["echo", "drop", "expired"]))
    targets = [build_local_target(), service.build_target_config()]
    audit = write_audit(
        tmp_path, images=20, margin=14, attacks=[build_attack_section(epsilon=7)], targets=targets
    )
    with ServeProcess(tmp_path, audit) as served:
        assert httpx.post(f"{served.url}/deployments/filter").status_code == 401
        assert stat.S_IMODE(served.auth_file.stat().st_mode) == 0o600
        status, output = served.trigger_run()
        assert status == 0, output + served.output
        [directory] = (tmp_path / "runs/shop").glob("2*")
        direct = run_audit(audit, tmp_path / "direct")
        assert read_report(directory).results == direct.results
        assert read_image_files(directory) == read_image_files(tmp_path / "direct")

        def count_task_runs():
            return Counter(run["name"][:5] for run in served.list_resources("task_runs"))

        wait_until(lambda: count_task_runs() == {"craft": 2, "evalu": 4}, 60)
        assert {"progress", "markdown"} == {
            artifact["type"] for artifact in served.list_resources("artifacts")
        }
        settings = httpx.get(f"{served.url}/admin/settings", auth=served.auth).json()["server"]
        assert settings["analytics_enabled"] is False
        assert "*" not in settings["api"]["cors_allowed_origins"]

        sent_count = service.received_image_count
        assert served.trigger_run("offline=true", "limit=5", "out=limited")[0] == 0
        limited = read_report(tmp_path / "limited")
        assert (
            limited.images.audited,
            limited.targets[1].verdict,
            service.received_image_count,
        ) == (
            5,
            None,
            sent_count,
        )

        service.tokens.clear()  # issued to other processes, so this process cannot redact them
        service.script = ["credentials"] * 50
        assert served.trigger_run("targets=baidu", "out=refused")[0] == 1
        assert served.trigger_run("targets=badu")[0] == 1
        assert served.get_final_states() == ["Completed", "Completed", "Inconclusive", "Failed"]
        assert served.send_interrupt() == 0
        assert "Traceback" not in served.output.rpartition("Failed")[2]
        assert "FailedRun" not in served.output
    with pytest.raises(httpx.ConnectError):
        httpx.get(f"{served.url}/health")
    assert b"planted" not in read_prefect_files(tmp_path)
    assert served.auth[1].encode() not in read_prefect_files(tmp_path)


def test_scheduled_run_reports_regression_to_webhook(tmp_path, start_emulator):
    write_audit(tmp_path, images=15)
    respond_robustly = create_robust_classifier(tmp_path / "photos")

    def respond_worse_after_first_run(image, prompt):
        if service.received_image_count == 1:
            time.sleep(5)  # creates a backlog of scheduled runs on a machine of any speed
        return (respond_robustly if service.received_image_count <= 60 else rank_colours)(
            image, prompt
        )

    service = start_emulator(HttpEmulator(predict_labels=respond_worse_after_first_run))
    with serve_webhook() as webhook:
        overrides = {"schedule": {"interval": "2s"}, "alerts": {"webhook": webhook.url}}
        audit = write_audit(tmp_path, targets=[service.build_target_config()], **overrides)
        with ServeProcess(tmp_path, audit) as served:
            wait_until(lambda: "Breach" in served.get_final_states())
            assert (
                next(state for state in served.get_final_states() if state != "Skipped")
                == "Completed"
            )

            assert "Skipped" in served.get_final_states()  # a run takes longer than the interval

            def get_event_names():
                query = {"filter": {"event": {"prefix": ["sea-eval."]}}}
                return {
                    event["event"] for event in served.list_resources("events", **query)["events"]
                }

            wait_until(
                lambda: (
                    {"sea-eval.measured", "sea-eval.skipped", "sea-eval.breach"}
                    <= get_event_names()
                ),
                60,
            )
            assert "Traceback" not in served.output
    first, second = map(read_report, sorted((tmp_path / "runs/shop").glob("2*"))[:2])
    assert (first.attacks[0].reused, second.attacks[0].reused, second.changes[0].rose) == (
        0,
        15,
        True,
    )
    [alert] = [body for body in webhook.received if body["verdict"] != "skipped"]
    assert (alert["verdict"], "increased significantly" in alert["text"]) == ("breach", True)
    assert b"planted" not in read_prefect_files(tmp_path)
    assert "planted" not in str((tmp_path / second.folder / "manifest.json").read_bytes())


def test_serve_resumes_run_after_process_tree_is_killed(tmp_path, start_emulator):
    service = start_emulator(HttpEmulator(script=[None] * 20 + ["timeout"] * 99))
    audit = write_audit(
        tmp_path, targets=[service.build_target_config(concurrency=2, timeout=3600)]
    )
    other_audit = write_audit(tmp_path / "other", name="other")
    served = ServeProcess(tmp_path, audit, other_audit)
    served.environment["PREFECT_API_AUTH_STRING"] = "owner:configured-password"
    with served:
        [deployment] = served.list_resources(
            "deployments", deployments={"name": {"any_": ["shop"]}}
        )
        served.post_json(
            f"deployments/{deployment['id']}/create_flow_run", state={"type": "SCHEDULED"}
        )
        wait_until(lambda: service.received_image_count == 22)
    service.script.clear()
    with served:
        wait_until(lambda: len(served.get_final_states()) == 2)
        assert served.get_final_states() == ["Crashed", "Completed"]
        assert httpx.post(f"{served.url}/deployments/filter").status_code == 401
        assert (served.auth_file.exists(), "configured-password" in served.output) == (False, False)

        # A deployment refuses another audit file, and ignores an entrypoint set through the API.
        httpx.patch(
            f"{served.url}/deployments/{deployment['id']}",
            json={"entrypoint": "missing_module.missing_flow"},
            auth=served.auth,
            timeout=60,
        ).raise_for_status()
        assert served.trigger_run(f"audit={other_audit}", name="shop")[0] == 1
        assert "this deployment runs only" in served.output
        assert not list(tmp_path.glob("other/runs/other/2*"))
        assert served.trigger_run(name="other")[0] == 0
    [directory] = (tmp_path / "runs/shop").glob("2*")
    assert (read_report(directory).result("http", "sea").scored, service.received_image_count) == (
        12,
        48 + 2,
    )
