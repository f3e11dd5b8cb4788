"""A real `sea-eval serve` process with a private Prefect home, and a mock webhook server."""

import json
import os
import re
import shlex
import signal
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import psutil

from tests.helpers.audits import find_free_port, run_command, start_command
from tests.helpers.polling import wait_until


class ServeProcess:
    """Runs `sea-eval serve` while it is entered. It can be entered again after exiting."""

    def __init__(self, directory, *audit_files):
        self.directory, self.audit_files, self.port = directory, audit_files, find_free_port()
        self.environment = {"PREFECT_HOME": str(directory / "prefect-home")}
        self.url = f"http://127.0.0.1:{self.port}/api"

    def __enter__(self):
        with (self.directory / "serve.log").open("w") as log:
            arguments = ("serve", *self.audit_files, "--port", self.port)
            options = {"cwd": self.directory, "env": self.environment, "stdout": log}
            self.process = start_command(*arguments, **options, start_new_session=True)
        wait_until(lambda: "--watch" in self.output or self.process.poll() is not None)
        assert self.process.poll() is None, self.output
        return self

    def __exit__(self, *_):
        self.kill_process_tree()

    @property
    def output(self):
        return (self.directory / "serve.log").read_text(encoding="utf-8")

    @property
    def auth_file(self):
        return self.directory / "prefect-home/sea-eval/auth-string"

    @property
    def auth(self):
        configured = self.environment.get("PREFECT_API_AUTH_STRING")
        return tuple((configured or self.auth_file.read_text(encoding="utf-8")).split(":"))

    def kill_process_tree(self):
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(self.process.pid)
            for process in [parent, *parent.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.wait()

    def send_interrupt(self):
        """Send SIGINT to the process group, as Ctrl-C does, and return the exit status."""
        os.killpg(self.process.pid, signal.SIGINT)
        return self.process.wait(120)

    def trigger_run(self, *parameters, name="sea-api-eval"):
        """Execute the commands that `serve` printed, and return the exit status and output."""
        exports = re.findall("^  (export .*)", self.output, re.MULTILINE)
        command = re.search(f".* deployment run sea-api-eval/{name} --watch", self.output)[0]
        flags = shlex.join(flag for parameter in parameters for flag in ("--param", parameter))
        script = "\n".join([*exports, f"{command} {flags}"])
        return run_command(
            "-c", script, program="/bin/sh", cwd=self.directory, env=self.environment
        )

    def list_resources(self, resource_type, **query):
        return self.post_json(f"{resource_type}/filter", **query)

    def post_json(self, path, **body):
        def send_request():  # Prefect responds with 503 while its database is locked
            response = httpx.post(f"{self.url}/{path}", json=body, auth=self.auth, timeout=60)
            return response.status_code != 503 and response

        return wait_until(send_request).raise_for_status().json()

    def get_final_states(self):
        """Return the state names of the flow runs that have ended, oldest first."""
        runs = self.list_resources("flow_runs", sort="EXPECTED_START_TIME_ASC")
        active_types = ("SCHEDULED", "PENDING", "RUNNING", "CANCELLING")
        return [run["state_name"] for run in runs if run["state_type"] not in active_types]


@contextmanager
def serve_webhook(status=200):
    """Yield a server whose `received` lists each POST's JSON body, and "ping" for each GET."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            server.received.append(json.loads(body) if body else "ping")
            self.send_response(server.status)
            self.end_headers()

        do_GET = do_POST  # noqa: N815

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.received, server.status = [], status
        server.url = f"http://127.0.0.1:{server.server_port}/planted-hook-token"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()
