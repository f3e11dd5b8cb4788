"""The credential of the local server, and the reuse of a server that is already listening."""

import stat
import threading
from base64 import b64decode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from prefect.settings import (
    PREFECT_API_AUTH_STRING,
    PREFECT_API_URL,
    PREFECT_HOME,
    PREFECT_SERVER_API_AUTH_STRING,
    get_current_settings,
    temporary_settings,
)

from sea_eval import InputError
from sea_eval.flows.server import ServerAccess, open_prefect_server


@pytest.fixture
def server(tmp_path):
    """Yield a mock Prefect server that records credentials and applies `is_authorised` to them."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            credential = b64decode(self.headers.get("Authorization", "")[len("Basic ") :]).decode()
            mock.credentials.add(credential)
            is_allowed = self.path == "/api/health" or mock.is_authorised(credential)
            self.send_response(200 if is_allowed else 401)
            self.end_headers()
            self.wfile.write(b"true")

        def log_message(self, *_):
            pass

    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock,
        temporary_settings({PREFECT_HOME: tmp_path}),
    ):
        mock.credentials, mock.is_authorised = set(), bool
        threading.Thread(target=mock.serve_forever, args=(0.02,), daemon=True).start()
        yield mock
        mock.shutdown()


def connect_to_server(server):
    with open_prefect_server(server.server_port) as access:
        return access.auth_file, get_current_settings().api.auth_string.get_secret_value()


def test_generated_credential_is_private_and_persistent(server):
    path, credential = connect_to_server(server)
    assert (path.read_text(encoding="utf-8"), len(credential) > 40) == (credential, True)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert connect_to_server(server) == (path, credential)


@pytest.mark.parametrize(("content", "mode"), [("", 0o600), ("owner:exposed", 0o644)])
def test_empty_or_exposed_credential_is_replaced(server, content, mode):
    path, _ = connect_to_server(server)
    path.write_text(content, encoding="utf-8")
    path.chmod(mode)
    assert connect_to_server(server)[1] != content
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.parametrize("setting", [PREFECT_API_AUTH_STRING, PREFECT_SERVER_API_AUTH_STRING])
def test_configured_credential_is_used_unless_empty(server, setting):
    with temporary_settings({setting: "owner:password"}):
        assert connect_to_server(server) == (None, "owner:password")
    with temporary_settings({setting: ""}):
        assert connect_to_server(server)[1].startswith("sea-eval:")


def test_configured_server_gets_no_generated_credential(server):
    url = f"http://127.0.0.1:{server.server_port}/api"
    with temporary_settings({PREFECT_API_URL: url}), open_prefect_server(1) as access:
        assert (access, get_current_settings().api.auth_string) == (ServerAccess(url), None)


@pytest.mark.parametrize(
    ("is_authorised", "message"), [(True, "requires no authentication"), (False, "a different")]
)
def test_server_without_the_credential_is_refused(server, is_authorised, message):
    server.is_authorised = lambda _: is_authorised
    with pytest.raises(InputError, match=message):
        connect_to_server(server)


def test_server_of_another_user_receives_no_credential(server, monkeypatch):
    monkeypatch.setattr("psutil.process_iter", list)
    with pytest.raises(InputError, match="belongs to another user"):
        connect_to_server(server)
    assert server.credentials == {""}
