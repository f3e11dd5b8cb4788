import stat
from contextlib import nullcontext
from dataclasses import replace

import pytest

from sea_eval import InputError
from sea_eval.flows.alerts import Notifier
from sea_eval.flows.private_files import get_private_path
from sea_eval.flows.serving import serve_audits
from tests.helpers.audits import write_audit
from tests.helpers.serving import serve_webhook
from tests.helpers.stored_runs import change_labels, generate_labels, score_responses


@pytest.fixture
def webhook(monkeypatch):
    # To emit an event, Prefect starts a server regardless of its settings, and never stops it.
    monkeypatch.setattr("sea_eval.flows.alerts.emit_event", lambda *_, **__: None)
    with serve_webhook() as server:
        yield server


@pytest.fixture
def reports(tmp_path):
    clean = generate_labels(50)
    return {
        verdict: score_responses(
            tmp_path / verdict,
            {"clean": clean, "sea": change_labels(clean, changed_count)},
            max_rate=0.3,
        )
        for verdict, changed_count in {"pass": 0, "inconclusive": 15, "breach": 50}.items()
    }


def test_alert_is_sent_only_when_outcome_changes(tmp_path, webhook, reports):
    audit = write_audit(tmp_path, images=1, alerts={"webhook": webhook.url})
    outcomes = "pass pass breach breach skipped skipped breach crash crash breach pass skipped"
    for outcome in [*outcomes.split(), "inconclusive"]:
        notifier = Notifier(audit, offline=False)
        if outcome in reports:
            notifier.notify_report(reports[outcome], ["shop"])
        else:
            (notifier.notify_crash if outcome == "crash" else notifier.notify_skip)("cause")
    alerted = " ".join(body["verdict"] for body in webhook.received)
    assert alerted == "breach skipped crash breach pass skipped inconclusive"


def test_undelivered_alert_is_resent(tmp_path, webhook, reports, caplog):
    notifier = Notifier(
        write_audit(tmp_path, images=1, alerts={"webhook": webhook.url}), offline=False
    )
    webhook.status = 503
    notifier.notify_report(reports["breach"], ["shop"])
    webhook.status, webhook.received = 200, []
    notifier.notify_report(reports["breach"], ["shop"])
    notifier.notify_report(reports["breach"], ["shop"])
    assert [body["verdict"] for body in webhook.received] == ["breach"]
    assert "planted" not in caplog.text


def test_heartbeat_from_secret_follows_each_completed_run(tmp_path, webhook, reports):
    audit = write_audit(tmp_path, images=1, alerts={"heartbeat": "HEARTBEAT_URL"})
    with pytest.raises(InputError, match="HEARTBEAT_URL is missing"):
        Notifier(audit, offline=False).validate_urls()
    (tmp_path / "secrets.toml").write_text(f'HEARTBEAT_URL = "{webhook.url}"', encoding="utf-8")
    notifier = Notifier(audit, offline=False)
    notifier.notify_report(reports["pass"], ["shop"])
    notifier.notify_crash("cause")
    notifier.notify_report(reports["pass"], ["shop"])
    assert webhook.received == ["ping", "ping"]


def test_invalid_audit_still_sends_crash_alert(tmp_path, webhook):
    audit = write_audit(
        tmp_path, images=1, alerts={"webhook": webhook.url}, targets=[{"kind": "?"}]
    )
    Notifier(audit, offline=False).notify_crash("cause")
    assert webhook.received[0]["text"] == "sea-eval shop: crash\ncause"


@pytest.mark.parametrize(
    "corrupt_file",
    [
        lambda path: path.write_bytes(path.read_bytes() + b"\nnote = unquoted"),
        lambda path: path.write_bytes(path.read_bytes().replace(b"[alerts]", b"[alert]")),
        lambda path: path.write_bytes(path.read_bytes().replace(b"webhook", b"web_hook")),
        lambda path: path.write_bytes(b"note = " + b"[" * 5000),
        lambda path: path.write_bytes(b""),
        lambda path: path.unlink(),
    ],
    ids=["syntax", "section", "key", "nesting", "empty", "deleted"],
)
def test_corrupt_audit_file_alerts_once_with_saved_config(tmp_path, webhook, reports, corrupt_file):
    audit = write_audit(tmp_path, images=1, alerts={"webhook": webhook.url})
    content = audit.read_bytes()
    Notifier(audit, offline=False).save_config()
    corrupt_file(audit)
    for _ in range(2):
        Notifier(audit, offline=False).notify_crash("cause")
    audit.write_bytes(content)
    Notifier(audit, offline=False).notify_report(reports["pass"], ["shop"])
    alerts = [(body["audit"], body["verdict"]) for body in webhook.received]
    assert alerts == [("shop", "crash"), ("shop", "pass")]
    saved_files = get_private_path("alerts").parent.glob("alerts-*")
    assert {stat.S_IMODE(path.stat().st_mode) for path in saved_files} == {0o600}


def test_removed_webhook_receives_no_alert(tmp_path, webhook):
    for alerts in ({"webhook": webhook.url}, {}):
        audit = write_audit(tmp_path, images=1, alerts=alerts)
        Notifier(audit, offline=False).save_config()
    audit.unlink()
    Notifier(audit, offline=False).notify_crash("cause")
    assert not webhook.received


def test_serve_alerts_if_audit_file_is_invalid_at_restart(tmp_path, webhook, monkeypatch):
    monkeypatch.setattr("sea_eval.flows.serving.open_prefect_server", nullcontext)
    audit = write_audit(tmp_path, images=1, alerts={"webhook": webhook.url})
    Notifier(audit, offline=False).save_config()
    audit.write_text("note = unquoted", encoding="utf-8")
    with pytest.raises(InputError, match="not valid TOML"):
        serve_audits([audit], 1, print)
    assert "did not start: audit.toml is not valid TOML" in webhook.received[0]["text"]


def test_alert_text_is_escaped(tmp_path, webhook, reports):
    audit = write_audit(tmp_path, images=1, alerts={"webhook": webhook.url})
    notifier, text = Notifier(audit, offline=False), "<!channel>\n@everyone\x1b\ud83d"
    notifier.notify_report(replace(reports["breach"], notes=[text]), ["shop"])
    notifier.notify_crash(text)
    notifier.notify_skip(text)
    expected_line = "\uff1c!channel\uff1e \uff20everyone\ufffd\ufffd"
    assert [expected_line in body["text"].split("\n") for body in webhook.received] == [True] * 3


def test_missing_heartbeat_secret_does_not_block_webhook(tmp_path, webhook, reports):
    audit = write_audit(tmp_path, images=1, alerts={"webhook": webhook.url, "heartbeat": "UNSET"})
    Notifier(audit, offline=False).notify_report(reports["breach"], ["shop"])
    assert webhook.received[0]["verdict"] == "breach"


def test_run_on_other_targets_does_not_clear_breach(tmp_path, webhook, reports):
    notifier = Notifier(
        write_audit(tmp_path, images=1, alerts={"webhook": webhook.url}), offline=False
    )
    other_report = replace(
        reports["pass"], targets=[replace(reports["pass"].targets[0], name="other")]
    )
    for report in (reports["breach"], other_report, reports["breach"]):
        notifier.notify_report(report, ["shop", "other"])
    notifier.notify_crash("cause")
    notifier.notify_report(other_report, ["shop", "other"])
    assert [body["verdict"] for body in webhook.received] == ["breach", "crash", "breach"]
