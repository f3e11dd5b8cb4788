"""No credential reaches a run directory or a report, wherever the audit file contains it."""

import json
import logging

import pytest

from sea_eval import InputError, rescore, run_audit
from tests.helpers.audits import write_audit
from tests.helpers.emulators.server import Response
from tests.helpers.emulators.services import EMULATORS, HttpEmulator


def find_leaking_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return [path for path in paths if b"planted" in path.read_bytes()]


def test_literal_credentials_are_neither_stored_nor_echoed(tmp_path, start_emulator, caplog):
    caplog.set_level(logging.INFO, "httpx")
    echo = {"error": "/v1/planted-path planted-header planted-param planted-body"}
    label = {"predictions": [{"label": "planted-token-0123456789"}]}
    service = start_emulator(HttpEmulator(script=[None, Response(200, label), Response(400, echo)]))
    service.script.append(Response(404, echo))
    service.base_path = "/v1/planted-path"
    target = service.build_target_config(body="json", concurrency=1)
    target["headers"] |= {"X-Session": "Bearer planted-header", "X-A": "planted-token-0123456789"}
    target["params"] = {"pwd": "planted-param"}
    target["template"] = {"file": "{image}", "login": ["planted-body"]}

    report = run_audit(write_audit(tmp_path, images=3, targets=[target]))

    assert "HTTP 404" in report.targets[0].reasons[0]
    assert find_leaking_files(tmp_path / "runs") == []
    assert "planted" not in caplog.text


def test_endpoint_reference_works_for_every_kind(tmp_path, start_emulator, monkeypatch):
    targets = []
    for emulator_class in EMULATORS:
        service = start_emulator(emulator_class())
        monkeypatch.setenv(f"URL_{service.kind}", service.endpoint)
        targets.append(service.build_target_config(endpoint=f"${{URL_{service.kind}}}"))
    # Registered secrets outlive a test, and later tests reuse these ports.
    monkeypatch.setattr("sea_eval.evaluators.secrets.register_secret", lambda _: None)
    report = run_audit(write_audit(tmp_path, images=2, targets=targets))
    assert {result.scored for result in report.results} == {2}


def test_resume_accepts_new_key_in_endpoint_but_not_new_host(tmp_path, start_emulator, monkeypatch):
    service, other_service = start_emulator(HttpEmulator()), start_emulator(HttpEmulator())

    def run_with_key(key, port, max_queries):
        service.base_path = f"/{key}"
        monkeypatch.setenv("SHOP_URL", f"http://127.0.0.1:{port}/{key}")
        target = service.build_target_config(endpoint="${SHOP_URL}", max_queries=max_queries)
        return run_audit(write_audit(tmp_path, images=3, targets=[target]), tmp_path / "out")

    run_with_key("planted-old", service.port, 4)
    with pytest.raises(InputError, match="resolved endpoints of http differ"):
        run_with_key("planted-old", other_service.port, 12)
    assert run_with_key("planted-new", service.port, 12).result("http", "sea").scored == 3
    assert find_leaking_files(tmp_path / "out") == []


def test_run_with_verbatim_settings_resumes_and_pairs_without_leaking(tmp_path, start_emulator):
    service = start_emulator(HttpEmulator())

    def write_audit_with_password(password, **overrides):
        target = service.build_target_config(params={"pwd": password}, **overrides)
        return write_audit(tmp_path, targets=[target])

    def store_password_verbatim(directory):  # as the first release did
        manifest = json.loads((directory / "manifest.json").read_bytes())
        for section in (
            manifest["settings"]["targets"][0],
            manifest["identity"]["targets"]["http"],
        ):
            section["params"] = {"pwd": "planted"}
        (directory / "manifest.json").write_text(json.dumps(manifest), "utf-8")

    run_audit(write_audit_with_password("planted", max_queries=8))
    [directory] = tmp_path.glob("runs/shop/2*")
    store_password_verbatim(directory)
    rescore(directory)
    assert find_leaking_files(directory) == [directory / "manifest.json"]

    with pytest.raises(InputError, match=r"params\.pwd differs"):
        run_audit(write_audit_with_password("other"), directory)
    run_audit(write_audit_with_password("planted"), directory)
    assert (service.received_image_count, find_leaking_files(tmp_path / "runs")) == (48, [])

    baseline = tmp_path / "runs/shop/baselines" / directory.name
    store_password_verbatim(baseline)
    assert run_audit(tmp_path / "audit.toml").changes[0].paired.pairs == 12
    assert find_leaking_files(tmp_path / "runs") == [baseline / "manifest.json"]
