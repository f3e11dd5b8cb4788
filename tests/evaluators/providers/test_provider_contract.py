"""The behaviour required of every hosted kind, tested with its real SDK against its emulator."""

import datetime
import gzip
import ipaddress
import json
import logging
import socket
import ssl
import tracemalloc
from functools import cache
from itertools import repeat
from urllib.parse import quote_plus

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from sea_eval.errors import InputError
from sea_eval.evaluators.answers import Query, Status
from sea_eval.evaluators.http_client import MAX_RESPONSE_BYTES
from tests.helpers.dispatching import connect_emulator, get_response_labels, hash_query
from tests.helpers.emulators.server import COLOURS, FAULT_KINDS, Response
from tests.helpers.emulators.services import CHINESE_LABELS, EMULATORS
from tests.helpers.polling import wait_until


@pytest.fixture(params=EMULATORS, ids=lambda emulator_class: emulator_class.kind)
def service(request):
    with request.param() as emulator:
        yield emulator


def test_adapter_returns_service_labels_for_each_image(service):
    with connect_emulator(service) as harness:
        responses = harness.send_queries(20)
    expected = {digest: labels for digest, _, labels in service.served_predictions}
    assert {
        hash_query(query): get_response_labels(response)
        for query, response in harness.saved_responses
    } == expected
    for image_id in range(20):
        colour = COLOURS[image_id % 3]
        assert get_response_labels(responses[image_id])[0] == (
            CHINESE_LABELS[colour] if service.kind == "baidu" else colour
        )
    assert harness.reserved_count == service.received_image_count == 20


def test_injected_faults_lose_no_response_and_every_request_is_counted(service):
    service.fault_rate = 0.3
    with connect_emulator(service, timeout=0.5) as harness:
        harness.probe_target()
        harness.send_queries(harness.create_queries(20 * harness.adapter.batch_size + 20, start=1))
    image_count = 20 * harness.adapter.batch_size + 21
    assert harness.stop_reason is None
    assert sorted(query.image_id for query, _ in harness.saved_responses) == list(
        range(image_count)
    )
    expected = {digest: labels for digest, _, labels in service.served_predictions}
    assert {
        hash_query(query): get_response_labels(response)
        for query, response in harness.saved_responses
    } == expected
    assert harness.reserved_count >= service.received_image_count > image_count


def test_sdk_never_retries_request(service):
    for fault in (*FAULT_KINDS, "credentials"):
        service.script = [None, fault]
        initial_count = service.received_image_count
        with connect_emulator(service, query_limit=2) as harness:
            harness.send_queries(1)
            if fault == "timeout":  # set late, so that a slow first response does not time out
                harness.adapter.wire.timeout = (30, 0.3, 30, 30)  # connect, read, write, pool
            harness.send_queries(harness.create_queries(1, start=1))
        wait_until(lambda: not service.script)  # the client may time out before it is read
        assert service.received_image_count - initial_count == 2, fault
        assert 1 not in harness.responses, fault


def test_connect_names_missing_secret(service):
    with (
        pytest.raises(InputError, match=service.secret_name),
        connect_emulator(service, secrets={}),
    ):
        pass


def test_invalid_api_key_stops_target_immediately(service):
    invalid_secrets = dict.fromkeys(service.environment, "a-wrong-key")
    with connect_emulator(service, secrets=invalid_secrets, concurrency=1) as harness:
        assert harness.send_queries(40) == {}
    assert "refused the credentials" in harness.stop_reason
    assert "a-wrong-key" not in harness.stop_reason
    assert len(service.log) <= 1


def test_exhausted_quota_stops_target_without_recording_failures(service):
    service.quota = 16
    with connect_emulator(service, concurrency=1) as harness:
        responses = harness.send_queries(60)
    assert sorted(responses) == list(range(16))
    assert "quota" in harness.stop_reason
    assert [entry.fault for entry in service.log if entry.fault] == ["quota"]


def test_query_limit_is_reached_and_not_exceeded(service):
    with connect_emulator(service, query_limit=21) as harness:
        responses = harness.send_queries(40)
    assert sorted(responses) == list(range(21))
    assert service.received_image_count == 21
    assert "max_queries" in harness.stop_reason


def test_invalid_image_fails_without_affecting_other_images(service):
    with connect_emulator(service) as harness:
        queries = harness.create_queries(6)
        queries[0] = Query(0, "clean", b"not an image", queries[0].prompt)
        responses = harness.send_queries(queries)
    assert [responses[image_id].status for image_id in range(6)] == [Status.FAILED] + [
        Status.OK
    ] * 5
    assert harness.stop_reason is None


def test_response_without_labels_has_status_empty(service):
    service.predict_labels = lambda image, prompt: (
        "red" if service.received_image_count == 2 else []
    )
    with connect_emulator(service) as harness:
        assert harness.probe_target(3).status is Status.EMPTY
        assert harness.send_queries(harness.create_queries(1, start=2))[2].status is Status.EMPTY


def test_only_empty_responses_stop_target_and_stay_retryable(service):
    service.predict_labels = lambda image, prompt: []
    with connect_emulator(service) as harness:
        harness.probe_target(9)
    assert "empty response for every image" in harness.stop_reason
    assert [response.status for _, response in harness.saved_responses] == [Status.UNREACHED] * 5


def test_probe_stops_after_refused_connections(service):
    with socket.socket() as unused_socket:  # reserves the port without listening
        unused_socket.bind(("127.0.0.1", 0))
        service.port = unused_socket.getsockname()[1]
        with connect_emulator(service) as harness:
            assert harness.probe_target().status is Status.UNREACHED
    assert f"127.0.0.1:{service.port} is not responding" in harness.stop_reason
    assert harness.reserved_count == 3
    assert not any(quote_plus(key) in harness.stop_reason for key in service.secrets)


def test_redirect_is_not_followed(service):
    service.script = [Response(307, b"", {"Location": service.endpoint + service.path})]
    with connect_emulator(service) as harness:
        harness.probe_target()
    assert "redirects" in harness.stop_reason
    assert service.received_image_count == 1


def test_oversized_response_is_rejected(service):
    service.script = [
        None,
        Response(200, b" " * (MAX_RESPONSE_BYTES + 1)),
        Response(200, b" " * 10**7),
    ]
    with connect_emulator(service) as harness:
        harness.probe_target()
        response = harness.send_queries(harness.create_queries(1, start=1))[1]
    assert (response.status, response.detail) == (Status.FAILED, "the response exceeds 8 MB")


@cache
def compress_spaces():
    return gzip.compress(b" " * (8 * MAX_RESPONSE_BYTES))


@pytest.mark.parametrize(
    "build_response",
    [
        lambda: Response(200, b"{}", {"Content-Length": 10**10}),
        lambda: Response(200, repeat(b" " * 2**16)),
        lambda: Response(200, compress_spaces(), {"Content-Encoding": "gzip"}),
        lambda: Response(200, gzip.compress(compress_spaces()), {"Content-Encoding": "gzip, gzip"}),
    ],
    ids=["content-length", "unbounded", "gzip", "nested-gzip"],
)
def test_oversized_response_is_rejected_with_bounded_memory(service, build_response):
    service.script = [None, build_response(), build_response()]
    with connect_emulator(service) as harness:
        harness.probe_target()
        tracemalloc.start()
        try:
            response = harness.send_queries(harness.create_queries(1, start=1))[1]
            _, peak_bytes = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert (response.status, response.detail) == (Status.FAILED, "the response exceeds 8 MB")
    assert peak_bytes < 5 * MAX_RESPONSE_BYTES


def test_gzip_response_is_decompressed_and_retried_if_corrupt(service):
    body = json.dumps(service.build_success([["compressed"]]).body).encode()
    headers, compressed = {"Content-Encoding": "gzip"}, gzip.compress(body)
    service.script = [
        Response(200, content, headers) for content in (body, compressed[:-12], compressed)
    ]
    with connect_emulator(service) as harness:
        assert get_response_labels(harness.probe_target()) == ["compressed"]
    assert service.received_image_count == 3


def test_secrets_are_redacted_from_logs_and_responses(service, caplog):
    for name in ("", "httpx", "httpcore", "urllib3", "google", "dashscope", "zhipuai"):
        caplog.set_level(logging.DEBUG, name)
    service.script = ["echo", "drop", "html", None, "expired", None, *["echo"] * 13, "credentials"]
    service.predict_labels = lambda image, prompt: " ".join(service.secrets)
    with connect_emulator(service) as harness:
        for image_id in range(4):
            harness.send_queries(harness.create_queries(1, start=image_id))
    statuses = [response.status for response in harness.responses.values()]
    assert statuses == [Status.OK, Status.OK, Status.UNREACHED]
    logged = caplog.text + repr([vars(record) for record in caplog.records])
    assert "HTTP Request" in logged
    assert all("[redacted]" in repr(response) for response in harness.responses.values())
    assert "[redacted]" in harness.stop_reason
    assert all("planted" in secret for secret in service.secrets)
    assert "planted" not in logged + repr(harness.responses) + harness.stop_reason


@pytest.fixture(scope="module")
def certificate_file(private_key, private_key_pem, tmp_path_factory):
    """A PEM file with a self-signed certificate for 127.0.0.1, and its private key."""
    name = x509.Name.from_rfc4514_string("CN=emulator")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(1)
    loopback = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, private_key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(loopback, False).sign(private_key, hashes.SHA256())
    path = tmp_path_factory.mktemp("tls") / "self-signed.pem"
    path.write_bytes(certificate.public_bytes(serialization.Encoding.PEM) + private_key_pem)
    return path


@pytest.mark.parametrize("emulator_class", EMULATORS)
def test_tls_certificate_is_verified(emulator_class, certificate_file, monkeypatch):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate_file)
    with emulator_class(tls=context) as service:
        with connect_emulator(service) as harness:
            harness.probe_target()
        assert "certificate is not trusted" in harness.stop_reason
        assert not service.log
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate_file))
        with connect_emulator(service) as harness:
            assert harness.probe_target().status is Status.OK


@pytest.mark.parametrize("path", [__file__, f"{__file__}.missing"], ids=["invalid", "missing"])
def test_connect_rejects_invalid_certificate_file(service, path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", path)
    with pytest.raises(InputError, match="SSL_CERT_FILE"), connect_emulator(service):
        pass


@pytest.mark.parametrize(("variable", "scheme"), [("ALL_PROXY", "socks5"), ("all_proxy", "socks")])
def test_loopback_target_ignores_socks_proxy(service, variable, scheme, monkeypatch):
    monkeypatch.setenv(variable, f"{scheme}://127.0.0.1:{service.port}")
    with connect_emulator(service) as harness:
        assert harness.probe_target().status is Status.OK
