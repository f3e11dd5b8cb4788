import os
import socket
import threading
import time
from contextlib import suppress
from contextvars import copy_context
from types import SimpleNamespace

import pytest

from sea_eval.errors import InputError
from sea_eval.evaluators.answers import Status
from sea_eval.evaluators.faults import ServiceError
from sea_eval.evaluators.hosted import before_write
from sea_eval.evaluators.http_client import HttpClient
from sea_eval.evaluators.secrets import Secrets
from tests.helpers.dispatching import connect_emulator, create_adapter
from tests.helpers.emulators.services import HttpEmulator, OpenAiEmulator


def test_loopback_requests_bypass_http_proxy(monkeypatch):
    with HttpEmulator() as service, OpenAiEmulator() as proxy:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.port}")
        for variable in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(variable, raising=False)
        with connect_emulator(service) as harness:
            assert harness.probe_target().status is Status.OK


def test_invalid_proxy_error_names_variable_and_omits_value(monkeypatch):
    for variable in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(variable)
    monkeypatch.setenv("all_proxy", "socks://planted:planted@127.0.0.1:9")
    target = {"name": "t", "kind": "http", "endpoint": "https://example.invalid", "labels": "label"}
    with pytest.raises(InputError, match="ALL_PROXY") as raised:
        create_adapter(target).connect(Secrets())  # sends no request
    assert "planted" not in str(raised.value)


@pytest.mark.parametrize(
    ("prefix", "chunk", "upload_bytes"),
    [
        (b"", b"HTTP/1.1 102 Processing\r\n\r\n", 1),
        (b"HTTP/1.1 200 OK\r\nX-Padding: ", b"x", 1),
        (b"HTTP/1.1 200 OK\r\n\r\n", b" ", 1),
        (b"", b"", 50_000_000),
    ],
    ids=["interim responses", "headers", "body", "upload"],
)
def test_timeout_bounds_slow_transfer(prefix, chunk, upload_bytes):
    def transfer_slowly():
        with suppress(OSError), listener.accept()[0] as connection:
            connection.sendall(prefix)
            for _ in range(500):  # ends long after the timeout, without a timeout error
                connection.sendall(chunk)
                if not chunk and not connection.recv(100_000):
                    return
                time.sleep(0.02)

    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        HttpClient(0.5, lambda _: None, use_proxy=False) as client,
    ):
        threading.Thread(target=transfer_slowly, daemon=True).start()
        with pytest.raises(ServiceError, match=r"within timeout = 0\.5 s"):
            client.post(
                f"http://127.0.0.1:{listener.getsockname()[1]}", content=bytes(upload_bytes)
            )


def test_timeout_restarts_per_request_and_excludes_rate_limit_wait(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr("sea_eval.evaluators.http_client.time", clock)
    context = copy_context()
    context.run(before_write.set, lambda: setattr(clock, "now", clock.now + 100))
    with HttpEmulator() as service, HttpClient(30, lambda _: None, use_proxy=False) as client:
        for _ in range(2):  # the second request reuses the connection
            assert context.run(client.post, f"{service.endpoint}/unknown").status_code == 404
            clock.now += 100
