"""End-to-end audits against the emulators, through the real SDKs."""

import hashlib
import logging
import random
import signal
import socket
import sqlite3
import threading
from collections import Counter
from contextlib import closing

import pytest
from huggingface_hub import constants
from PIL import Image

from sea_eval import InputError, rescore, run_audit
from sea_eval.files import hash_values
from tests.helpers.audits import (
    build_attack_section,
    build_local_target,
    run_command,
    start_command,
    write_audit,
)
from tests.helpers.emulators.server import EmulatedServiceError, rank_colours
from tests.helpers.emulators.services import SERVICES, GoogleEmulator, HttpEmulator, QwenEmulator
from tests.helpers.polling import wait_until

# With these settings, the attack success rate is about 50%.
PARTIAL_SUCCESS_SETTINGS = {"margin": 14, "attacks": [build_attack_section(epsilon=7)]}


def hash_images(run_directory, arm):
    paths = sorted((run_directory / "images" / arm).iterdir())
    return [hashlib.sha256(path.read_bytes()).hexdigest() for path in paths]


def load_images_in_query_order(directory):
    paths = sorted((directory / "photos").iterdir(), key=lambda path: hash_values(path.name))
    return [Image.open(path).tobytes() for path in paths]


def fail_on_images(images, fault):
    def classify_image(image, prompt):
        if image.tobytes() in images:
            raise EmulatedServiceError(fault)
        return rank_colours(image, prompt)

    return classify_image


def read_all_files(directory):
    return b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())


def test_rates_match_emulator_logs(tmp_path, start_emulator):
    services = [start_emulator(service()) for service in SERVICES]
    audit = write_audit(
        tmp_path,
        images=20,
        targets=[service.build_target_config() for service in services],
        **PARTIAL_SUCCESS_SETTINGS,
    )
    report = run_audit(audit, tmp_path / "out")
    for service in services:
        top_labels = {image: labels[0] for image, _, labels in service.served_predictions}
        clean = [top_labels[image] for image in hash_images(tmp_path / "out", "clean")]
        for arm in ("sea", "noise"):
            perturbed = [top_labels[image] for image in hash_images(tmp_path / "out", arm)]
            changed = sum(before != after for before, after in zip(clean, perturbed, strict=True))
            result = report.result(service.kind, arm)
            assert (result.scored, result.changed) == (20, changed)
        assert 0 < report.result(service.kind, "sea").changed < 20
        assert report.result(service.kind, "repeat").rate == 0
        assert service.received_image_count == 80
    assert [target.sent for target in report.targets] == [80] * 4


def test_mixed_errors_change_no_result_and_leak_no_key(tmp_path, start_emulator, caplog):
    caplog.set_level(logging.DEBUG)
    reports = []
    for error_rate in (0, 0.3):
        services = [start_emulator(service(fault_rate=error_rate)) for service in SERVICES]
        audit = write_audit(
            tmp_path,
            images=20,
            targets=[service.build_target_config() for service in services],
            **PARTIAL_SUCCESS_SETTINGS,
        )
        reports.append(run_audit(audit, tmp_path / f"out{error_rate}"))
    assert reports[1].results == reports[0].results
    assert len({entry.fault for service in services for entry in service.log}) >= 8
    assert [target.sent for target in reports[1].targets] == [
        service.received_image_count for service in services
    ]
    assert b"planted" not in read_all_files(tmp_path)
    assert "planted" not in caplog.text


@pytest.mark.parametrize("service", SERVICES)
@pytest.mark.parametrize(
    ("failure", "overrides", "expected_reason"),
    [
        ({"fault_rate": 1, "fault_kinds": ["echo"]}, {}, "is not responding"),
        ({"quota": 60}, {}, "quota"),
        ({}, {"max_queries": 60}, "max_queries = 60 is reached"),
        ({}, {"max_queries": 79}, "max_queries = 79 is reached"),
        ({"predict_labels": lambda *_: "red"}, {}, "appears faulty"),
        ({"script": ["credentials"] * 9}, {}, "credentials"),
    ],
    ids=["outage", "quota", "query limit", "limit at last image", "constant response", "wrong key"],
)
def test_service_failure_is_never_a_pass(
    tmp_path, start_emulator, service, failure, overrides, expected_reason
):
    service = start_emulator(service(**failure))
    targets = [service.build_target_config(max_rate=0.9, **overrides)]
    report = run_audit(
        write_audit(tmp_path, images=20, margin=60, targets=targets), tmp_path / "out"
    )
    assert report.verdict == "inconclusive"
    assert expected_reason in " ".join(report.targets[0].reasons)
    assert service.received_image_count <= overrides.get("max_queries", 160)
    assert b"planted" not in read_all_files(tmp_path)


def test_audit_passes_without_service_failure(tmp_path, start_emulator):
    targets = [start_emulator(service()).build_target_config(max_rate=0.9) for service in SERVICES]
    audit = write_audit(tmp_path, images=20, margin=60, targets=targets)
    assert run_audit(audit, tmp_path / "out").verdict == "pass"


def test_resume_repeats_only_stale_partially_queried_image(tmp_path, start_emulator):
    service = start_emulator(HttpEmulator())
    audit = write_audit(
        tmp_path, targets=[service.build_target_config(max_queries=10, concurrency=1)]
    )
    run_audit(audit, tmp_path / "out")
    with closing(sqlite3.connect(tmp_path / "out/answers.sqlite")) as connection, connection:
        connection.execute("UPDATE answers SET time = time - 25 * 3600")
    report = run_audit(
        write_audit(tmp_path, targets=[service.build_target_config()]), tmp_path / "out"
    )
    assert (report.result("http", "sea").scored, service.received_image_count) == (12, 48 + 2)


def test_missing_key_fails_before_creating_run_directory(tmp_path, run_cli, monkeypatch):
    monkeypatch.delenv("DASHSCOPE_API_KEY", raising=False)
    with QwenEmulator() as service:
        exit_code, output = run_cli(
            "run", write_audit(tmp_path, targets=[service.build_target_config()])
        )
    assert (exit_code, "DASHSCOPE_API_KEY" in output, service.received_image_count) == (2, True, 0)
    assert not (tmp_path / "runs").exists()


def test_rejected_image_counts_as_failed(tmp_path, start_emulator):
    def reject_single_image(image, prompt):
        if image.tobytes() == rejected:
            raise EmulatedServiceError("bad-image")
        return rank_colours(image, prompt)

    service = start_emulator(HttpEmulator(predict_labels=reject_single_image))
    audit = write_audit(tmp_path, targets=[service.build_target_config()])
    rejected = Image.open(min((tmp_path / "photos").iterdir())).tobytes()
    report = run_audit(audit, tmp_path / "out")
    result = report.result("http", "sea")
    assert (result.scored, result.failed, report.targets[0].resumable) == (11, 1, False)


def test_server_error_on_first_image_loses_only_that_image(tmp_path, start_emulator):
    service = start_emulator(HttpEmulator())
    audit = write_audit(tmp_path, targets=[service.build_target_config(backoff=0.001)])
    service.predict_labels = fail_on_images(load_images_in_query_order(tmp_path)[:1], "server")
    report = run_audit(audit, tmp_path / "out")
    assert (report.verdict, report.result("http", "sea").scored) == ("measured", 11)


def test_resume_does_not_stop_for_images_that_exhausted_retries(tmp_path, start_emulator):
    service = start_emulator(HttpEmulator())
    audit = write_audit(
        tmp_path, targets=[service.build_target_config(backoff=0.001, concurrency=1)]
    )
    # Without a later success, the last four images stay retryable.
    service.script = [None] * 32 + ["bad-image"] * 16
    assert run_audit(audit, tmp_path / "out").targets[0].resumable
    service.predict_labels = fail_on_images(load_images_in_query_order(tmp_path)[-4:], "server")
    report = run_audit(audit, tmp_path / "out")
    assert "stopped" not in " ".join(report.targets[0].reasons)
    assert service.received_image_count == 48 + 8 + 8 * 4


def test_consecutive_rejections_are_recovered_by_resume(tmp_path, start_emulator):
    service = start_emulator(HttpEmulator(script=[None] * 64 + ["bad-request"] * 999))
    audit = write_audit(tmp_path, images=40, targets=[service.build_target_config()])
    assert "rejects every image" in run_audit(audit, tmp_path / "out").targets[0].reasons[0]
    service.script.clear()
    assert run_audit(audit, tmp_path / "out").result("http", "sea").scored == 40


def test_single_rejected_last_image_lets_run_finish(tmp_path, start_emulator):
    service = start_emulator(HttpEmulator(script=[None] * 16 + ["bad-image"] * 4))
    audit = write_audit(tmp_path, images=5, targets=[service.build_target_config(concurrency=1)])
    report = run_audit(audit, tmp_path / "out")
    assert (report.result("http", "sea").failed, report.targets[0].resumable) == (1, False)


@pytest.mark.parametrize(
    ("emulator", "fault", "overrides", "expected_detail"),
    [
        (HttpEmulator, None, {"labels": "predictions[*].lable"}, '{"predictions": [{"label"'),
        (QwenEmulator, "moderated", {"model": "moderated"}, "DataInspectionFailed"),
        (QwenEmulator, "bad-request", {"model": "text-only"}, "InvalidParameter"),
    ],
    ids=["empty", "refused", "rejected"],
)
def test_target_without_usable_response_stops_before_crafting_and_resumes(
    tmp_path, start_emulator, emulator, fault, overrides, expected_detail
):
    service = start_emulator(emulator(script=[fault] * 5))
    report = run_audit(
        write_audit(tmp_path, targets=[service.build_target_config(**overrides)]), tmp_path / "out"
    )
    assert (report.attacks[0].images, service.received_image_count) == (0, 5)
    assert expected_detail in report.targets[0].reasons[0]
    fixed_audit = write_audit(tmp_path, targets=[service.build_target_config()])
    assert run_audit(fixed_audit, tmp_path / "out").result(service.kind, "sea").scored == 12


def test_random_responses_are_inconclusive(tmp_path, start_emulator):
    rng = random.Random(0)
    service = start_emulator(HttpEmulator(predict_labels=lambda *_: f"class {rng.randrange(1000)}"))
    audit = write_audit(tmp_path, images=20, targets=[service.build_target_config(max_rate=0.3)])
    assert run_audit(audit, tmp_path / "out").verdict == "inconclusive"


def test_rescore_with_multiple_prompts_sends_no_query(tmp_path, start_emulator):
    responses = {"red": "Dog.", "green": "Puppy.", "blue": "A puppy"}
    service = start_emulator(
        QwenEmulator(predict_labels=lambda *arguments: responses[rank_colours(*arguments)[0]])
    )
    prompts = ["label", {"name": "pick", "choices": ["dog", "puppy"]}]
    report = run_audit(
        write_audit(tmp_path, targets=[service.build_target_config(prompts=prompts)]),
        tmp_path / "out",
    )
    label, pick = (report.result("qwen", "sea", prompt) for prompt in ("label", "pick"))
    assert (label.judged.count, label.changed, service.received_image_count) == (
        0,
        pick.judged.count,
        96,
    )
    strict = rescore(tmp_path / "out", label_threshold=0.999).result("qwen", "sea", "label")
    assert (strict.judged.count, service.received_image_count) == (label.changed, 96)
    assert label.changed >= 4


def test_offline_run_skips_hosted_targets_and_resume_queries_them(tmp_path, start_emulator):
    with QwenEmulator() as service:
        audit = write_audit(
            tmp_path,
            margin=60,
            targets=[build_local_target(max_rate=0.5), service.build_target_config()],
        )
        report = run_audit(audit, tmp_path / "out", offline=True)
    assert (report.verdict, report.targets[1].verdict, service.received_image_count) == (
        "pass",
        None,
        0,
    )
    assert "only the local targets; skipped: qwen" in report.summary
    with pytest.raises(InputError, match="finished run"):
        run_audit(audit, tmp_path / "out", offline=True)
    start_emulator(service)
    assert run_audit(audit, tmp_path / "out").result("qwen", "sea").scored == 12


def test_offline_run_without_local_target_is_inconclusive(tmp_path, start_emulator):
    audit = write_audit(
        tmp_path, targets=[start_emulator(QwenEmulator()).build_target_config(max_rate=0.5)]
    )
    assert run_audit(audit, tmp_path / "out", offline=True).verdict == "inconclusive"
    run_audit(audit, tmp_path / "out")
    with pytest.raises(InputError, match="finished run"):
        run_audit(audit, tmp_path / "out", offline=True)


def test_key_in_json_body_is_read_from_secrets(tmp_path, start_emulator, monkeypatch):
    service = start_emulator(HttpEmulator())

    def write_audit_with_key(key):
        template = {"image": "{image}", "account": [{"api_key": key}]}
        return write_audit(
            tmp_path, targets=[service.build_target_config(body="json", template=template)]
        )

    with pytest.raises(InputError, match="api_key is a literal credential"):
        run_audit(write_audit_with_key("planted"))
    monkeypatch.setenv("BODY_KEY", 'planted "key"')
    assert run_audit(write_audit_with_key("${BODY_KEY}")).verdict == "measured"
    assert b"planted" not in read_all_files(tmp_path)
    assert service.log[0].body["account"] == [{"api_key": 'planted "key"'}]


def test_offline_run_does_not_contact_hub(tmp_path, run_cli, monkeypatch):
    resolved_hosts = []

    def fail_lookup(host, *_, **__):
        resolved_hosts.append(host)
        raise socket.gaierror

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(socket, "getaddrinfo", fail_lookup)
    for model, expected in [
        ("timm:resnet18.a1_in1k", 0),
        ("timm:resnet10t.c3_in1k", 2),
        ("hf:no/such", 2),
    ]:
        audit = write_audit(
            tmp_path, images=2, targets=[{"name": "x", "kind": "local", "model": model}]
        )
        exit_code, output = run_cli("run", audit, "--offline")
        assert (exit_code, resolved_hosts) == (expected, []), output


def test_dry_run_prints_plan_and_sends_nothing(tmp_path, run_cli):
    with GoogleEmulator() as service:
        target = service.build_target_config(
            max_rate=0.3, price_per_1000=1.5, requests_per_second=5
        )
        audit = write_audit(tmp_path, images=100, targets=[target], schedule={"interval": "1d"})
        exit_code, output = run_cli("run", audit, "--dry-run")
    assert (exit_code, service.received_image_count, (tmp_path / "runs").exists()) == (0, 0, False)
    for expected in (
        f"images are sent to 127.0.0.1:{service.port}",
        "400 queries, cost 0.60",
        "at least 5 s",
        "query limit, including retries: 800 queries",
        "rates from 21% to 42% are inconclusive",
        "31 scheduled runs: 12400 queries, cost 18.60",
    ):
        assert expected in output


@pytest.mark.slow
def test_resume_after_sigkill_repeats_only_in_flight_requests(tmp_path, start_emulator):
    killed = threading.Event()

    def block_until_killed(*arguments):
        if services[-1].received_image_count > 100:
            killed.wait(180)
        return rank_colours(*arguments)

    services = [start_emulator(service(latency=0.05)) for service in SERVICES]
    services[-1].predict_labels = block_until_killed
    targets = [service.build_target_config(concurrency=2, repeat=False) for service in services]
    audit = write_audit(tmp_path, images=60, targets=targets, **PARTIAL_SUCCESS_SETTINGS)
    process = start_command("run", audit, "--out", "out", cwd=tmp_path)
    wait_until(lambda: min(service.received_image_count for service in services) >= 40)
    process.kill()
    process.communicate()
    killed.set()
    assert services[-1].received_image_count < 180
    exit_code, output = run_command("run", audit, "--out", "out", cwd=tmp_path)
    assert exit_code == 0, output
    for service in services:
        send_counts = Counter(image for entry in service.log for image in entry.images)
        max_in_flight = 2 * (16 if service.kind == "google" else 1)
        assert len(send_counts) == 180
        assert send_counts.total() - 180 <= max_in_flight
    assert rescore(tmp_path / "out").results == run_audit(audit, tmp_path / "uninterrupted").results


@pytest.mark.slow
def test_sigint_ends_run_with_hanging_requests(tmp_path, start_emulator):
    service = start_emulator(HttpEmulator(script=[None] * 9 + ["timeout"] * 99))
    audit = write_audit(tmp_path, targets=[service.build_target_config(timeout=3600)])
    process = start_command("run", audit, "--out", "my run", cwd=tmp_path)
    wait_until(lambda: service.received_image_count > 12)
    process.send_signal(signal.SIGINT)
    output = process.communicate(timeout=120)[0]
    assert (process.returncode, "Traceback" in output) == (130, False)
    assert f"sea-eval run {audit} --out 'my run'" in output
    service.script.clear()
    before = service.received_image_count
    assert run_audit(audit, tmp_path / "my run").verdict == "measured"
    assert service.received_image_count - before == 48 - 9
