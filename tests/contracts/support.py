"""Helpers of the contract tests.

Everything in this package uses only frozen names and stored formats, so that it runs unchanged
against every release. For the same reason it does not import `tests.helpers`.
"""

import base64
import csv
import hashlib
import io
import json
import shutil
import sqlite3
import sys
import threading
from contextlib import closing, contextmanager, redirect_stderr, redirect_stdout
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image

from sea_eval.cli import main

FORMAT_1 = Path(__file__).with_name("fixtures") / "format-1"
CLASSES = ["red", "green", "blue"]
SURROGATES = [{"model": f"python:exact_models:{name}", "classes": CLASSES} for name in "abc"]
HOST_PLACEHOLDER = "127.0.0.1:PORT"


class _EmulatorHandler(BaseHTTPRequestHandler):
    """A webhook, and a classifier and a chat-completions API that name the dominant colour."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/webhook":
            self.server.alerts.append(json.loads(body))
            self.send_json({})
        elif self.path.endswith("/chat/completions"):
            data_url = json.loads(body)["messages"][0]["content"][0]["image_url"]["url"]
            colour = self.classify_image(base64.b64decode(data_url.partition(",")[2]))
            self.send_json({"choices": [{"message": {"content": colour}, "finish_reason": "stop"}]})
        else:
            self.send_json({"predictions": [{"label": self.classify_image(body), "score": 0.75}]})

    def classify_image(self, png):
        self.server.image_hashes.append(hashlib.sha256(png).hexdigest())
        return CLASSES[np.asarray(Image.open(io.BytesIO(png))).sum((0, 1)).argmax()]

    def send_json(self, response):
        body = json.dumps(response).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def start_emulator():
    """Yield a loopback server with its `host`, and the `image_hashes` and `alerts` it received."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _EmulatorHandler) as server:
        server.host = f"127.0.0.1:{server.server_port}"
        server.image_hashes, server.alerts = [], []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def copy_fixtures(directory, host, *names):
    """Merge the named format-1 fixtures into `directory`, with their endpoints set to `host`."""
    for name in names:
        shutil.copytree(FORMAT_1 / name, directory, dirs_exist_ok=True)
    replace_in_text_files(directory, HOST_PLACEHOLDER, host)
    return directory


def replace_in_text_files(directory, old, new):
    for path in directory.rglob("*"):
        if path.suffix in (".json", ".toml"):
            path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))


def run_command(*arguments):
    """Run `sea-eval` in this process, and return its exit code and output."""
    output = io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["sea-eval", *map(str, arguments)]),
        mock.patch.dict("os.environ", COLUMNS="200"),
        redirect_stdout(output),
        redirect_stderr(output),
    ):
        try:
            main()
        except SystemExit as system_exit:
            return system_exit.code, output.getvalue()
    raise AssertionError("main() returned without an exit code")


def read_json(path):
    return json.loads(Path(path).read_bytes())


def read_csv(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def query_database(run_directory, sql, file_name="answers.sqlite"):
    with closing(sqlite3.connect(Path(run_directory, file_name))) as connection:
        return connection.execute(sql).fetchall()


def create_images(count, size=16):
    """Return `count` distinct uint8 images of shape (3, size, size), without a random generator."""
    values = torch.arange(count * 3 * size * size) ** 2 % 251
    return values.view(count, 3, size, size).to(torch.uint8)
