"""An authenticated Prefect server on loopback, for the duration of `sea-eval serve`."""

import os
import secrets
import subprocess
import sys
import time
from base64 import b64encode
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
from filelock import FileLock
from prefect.settings import (
    PREFECT_API_AUTH_STRING,
    PREFECT_API_URL,
    get_current_settings,
    temporary_settings,
)

from sea_eval.errors import InputError
from sea_eval.flows.private_files import get_private_path, write_private_file

STARTUP_TIMEOUT_SECONDS = 300  # the first start creates the database
SHUTDOWN_TIMEOUT_SECONDS = 15
_LOG_FILE = "sea-eval-server.log"  # in Prefect's home directory
_AUTH_FILE = "auth-string"


@dataclass(frozen=True)
class ServerAccess:
    """What a client needs to connect to the server.

    Attributes:
        url: The API URL.
        auth_file: The file that contains the generated `user:password`, or None if Prefect's own
            settings determine the authentication.
    """

    url: str
    auth_file: Path | None = None


@contextmanager
def open_prefect_server(port: int) -> Iterator[ServerAccess]:
    """Connect Prefect to the configured server, or else to an authenticated local one on `port`.

    A server that is started here is stopped on exit.

    Raises:
        InputError: The server exits or does not become healthy within the startup timeout, or
            `port` has a server that belongs to another user or does not require the credential.
    """
    settings = get_current_settings()
    if settings.api.url:
        yield ServerAccess(settings.api.url)
        return
    url, home = f"http://127.0.0.1:{port}/api", Path(settings.home)
    if configured := settings.server.api.auth_string or settings.api.auth_string:
        auth_file, auth_string = None, configured.get_secret_value()
    else:
        auth_file = get_private_path(_AUTH_FILE)
        auth_string = _load_or_generate_auth_string(auth_file)
    # In a run's process, an empty or different value would override the setting below.
    os.environ.pop("PREFECT_API_AUTH_STRING", None)
    with ExitStack() as stack:
        # A server may remain from a `serve` that was killed or that serves other audits.
        if not _is_healthy(url):
            server = _start_server(port, home, auth_string)
            stack.callback(_stop_server, server)
            _wait_for_server(server, url, home)
        _verify_server(url, port, auth_string)
        with temporary_settings({PREFECT_API_URL: url, PREFECT_API_AUTH_STRING: auth_string}):
            yield ServerAccess(url, auth_file)


def _load_or_generate_auth_string(path: Path) -> str:
    """Read the credential, replacing it if it is missing, empty or accessible to other users."""
    with FileLock(path.with_suffix(".lock")):
        with suppress(FileNotFoundError):
            is_private = os.name == "nt" or not path.stat().st_mode & 0o077
            if is_private and (auth_string := path.read_text(encoding="utf-8").strip()):
                return auth_string
        write_private_file(path, auth_string := f"sea-eval:{secrets.token_urlsafe(32)}")
        return auth_string


def _verify_server(url: str, port: int, auth_string: str) -> None:
    """Raise `InputError` unless the server is this user's and requires `auth_string`."""

    def is_accepted(headers: dict[str, str]) -> bool:
        response = httpx.get(f"{url}/admin/version", headers=headers, timeout=60, trust_env=False)
        return response.status_code != httpx.codes.UNAUTHORIZED

    # Ownership comes first, so that the credential is never sent to another user's process.
    if not _is_listener_owned(port):
        problem = "belongs to another user"
    elif is_accepted({}):
        problem = "requires no authentication"
    elif not is_accepted({"Authorization": f"Basic {b64encode(auth_string.encode()).decode()}"}):
        problem = "requires a different PREFECT_API_AUTH_STRING"
    else:
        return
    raise InputError(
        f"the server on port {port} {problem}; stop it, set a different --port, or select it"
        f" explicitly with PREFECT_API_URL={url}"
    )


def _is_listener_owned(port: int) -> bool:
    """Return whether a process of the current user listens on 127.0.0.1:`port`."""
    username = psutil.Process().username()
    addresses = {(host, port) for host in ("127.0.0.1", "0.0.0.0")}
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.username() == username and any(
                connection.status == psutil.CONN_LISTEN and connection.laddr in addresses
                for connection in process.net_connections("tcp4")
            ):
                return True
    return False


def _start_server(port: int, home: Path, auth_string: str) -> "subprocess.Popen[bytes]":
    defaults = {
        # By default, Prefect accepts requests from any web page.
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": f"http://127.0.0.1:{port},http://localhost:{port}",
        # After a power loss, in-memory leases would block a deployment permanently.
        "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": (
            "prefect.server.concurrency.lease_storage.filesystem"
        ),
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "ui"),
    }
    home.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-P", "-m", "prefect", "--no-prompt", "server", "start"]
    with (home / _LOG_FILE).open("wb") as log:
        return subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            env=defaults | dict(os.environ) | {"PREFECT_SERVER_API_AUTH_STRING": auth_string},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,  # after Ctrl-C it must stay up until the runs have reported
        )


def _wait_for_server(server: "subprocess.Popen[bytes]", url: str, home: Path) -> None:
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    while not _is_healthy(url):
        if server.poll() is not None or time.monotonic() > deadline:
            raise InputError(
                f"the Prefect server did not start at {url}; if the port is in use, set a different"
                f" --port. The server's log is {home / _LOG_FILE}"
            )
        time.sleep(0.25)


def _stop_server(server: "subprocess.Popen[bytes]") -> None:
    server.terminate()
    try:
        server.wait(SHUTDOWN_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        server.kill()


def _is_healthy(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health", timeout=2, trust_env=False).text == "true"
    except httpx.HTTPError:
        return False
