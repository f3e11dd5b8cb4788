"""The base class of the emulators: authentication, limits, fault injection and a request log.

with QwenEmulator(fault_rate=0.3) as qwen:
    qwen.build_target_config(max_rate=0.5)  # its [[targets]] section
    qwen.environment                        # its dummy secrets
    qwen.log                                # one LogEntry per request with images
"""

import hashlib
import json
import random
import select
import sys
import threading
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from itertools import chain
from urllib.parse import parse_qsl, urlsplit

from PIL import Image, ImageStat

COLOURS = ("red", "green", "blue")
FAULT_KINDS = ("throttle", "server", "timeout", "drop", "html", "inside-200", "expired", "echo")


def rank_colours(image, prompt):
    """Return `COLOURS` by descending channel mean. Text services respond with the first."""
    means = ImageStat.Stat(image).mean
    return sorted(COLOURS, key=lambda colour: -means[COLOURS.index(colour)])


class EmulatedServiceError(Exception):
    """Raised by `predict_labels` with an error name, such as "bad-image" or "moderated"."""


@dataclass
class LogEntry:
    time: float  # arrival time, on the monotonic clock
    images: tuple[str, ...]  # SHA-256 digests
    prompt: str | None
    body: object  # the parsed request body
    predictions: list | None = None  # per image: the ranked labels, or None if it is invalid
    fault: str | None = None


@dataclass
class Request:
    path: str
    query: dict
    headers: object
    body: bytes


@dataclass
class Response:
    status: int
    body: object  # bytes, an iterator of them to send in chunks, or a value to send as JSON
    headers: dict = field(default_factory=dict)


class Emulator:
    """An HTTP server that emulates one service. Subclasses implement its wire protocol.

    Every argument is also an attribute, which a test may change while the server runs.

    Args:
        predict_labels: Maps an image and a prompt to a label or a list of labels.
        latency: The delay before each response, in seconds.
        rate: The maximum number of requests in any one second.
        quota: The number of images after which the quota is exhausted.
        fault_rate: The fraction of requests that fail with one of `fault_kinds`.
        script: For each of the first requests, a fault name, a `Response`, or None to succeed.
        seed: The seed of the fault injection.
        retry_after: The Retry-After header of throttled responses.
        port: The port to listen on; 0 selects a free one.
        tls: A server-side SSLContext, to serve HTTPS.
    """

    kind: str
    secret_name: str
    base_path = ""  # the path of the endpoint URL
    path: str  # appended to the endpoint URL
    image_size_range = (1, 10_000)
    max_image_bytes = 20_000_000

    def __init__(
        self,
        *,
        predict_labels=rank_colours,
        latency=0.0,
        rate=None,
        quota=None,
        fault_rate=0.0,
        fault_kinds=FAULT_KINDS,
        script=(),
        seed=0,
        retry_after=None,
        port=0,
        tls=None,
    ):
        self.predict_labels, self.latency, self.rate, self.quota = (
            predict_labels,
            latency,
            rate,
            quota,
        )
        self.fault_rate, self.fault_kinds, self.script = fault_rate, fault_kinds, list(script)
        self.seed, self.retry_after, self.port, self.tls = seed, retry_after, port, tls
        self.key = f"planted+{self.kind}/key=.7f3a9c51"  # changes when URL-encoded
        self.log = []
        self.peak_concurrency = 0
        self._in_flight_count = self._billed_image_count = 0
        self._admission_times = []
        self._attempt_counts = Counter()
        self._lock = threading.RLock()
        self._closed = threading.Event()

    def __enter__(self):
        self._closed.clear()
        self._server = _Server(("127.0.0.1", self.port), _Handler)
        self._server.emulator = self
        self.port = self._server.server_port
        if self.tls:
            self._server.socket = self.tls.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    @property
    def endpoint(self):
        return f"http{'s' if self.tls else ''}://127.0.0.1:{self.port}{self.base_path}"

    @property
    def environment(self):
        return {self.secret_name: self.key}

    @property
    def secrets(self):
        """Every key and token that must not leak."""
        return list(self.environment.values())

    def build_target_config(self, **overrides):
        """Return a [[targets]] section for this server, with delays short enough for a test."""
        section = {"name": self.kind, "kind": self.kind, "endpoint": self.endpoint}
        defaults = {"requests_per_second": self.rate or 200, "concurrency": 8, "backoff": 0.01}
        if self.latency:
            del defaults["concurrency"]
        if self.fault_rate and "timeout" in self.fault_kinds:
            defaults["timeout"] = self.latency + 1.5
        return section | defaults | overrides

    @property
    def received_image_count(self):
        """The number of images received, including those in failed requests."""
        return sum(len(entry.images) for entry in self.log)

    @property
    def served_predictions(self):
        """(SHA-256, prompt, labels) for each image that got a successful response."""
        return [
            (image, entry.prompt, labels)
            for entry in self.log
            if entry.predictions
            for image, labels in zip(entry.images, entry.predictions, strict=True)
            if labels is not None
        ]

    @property
    def peak_rate(self):
        """The maximum number of requests received within one second."""
        times = sorted(entry.time for entry in self.log)
        return max(
            (bisect_left(times, start + 1) - index for index, start in enumerate(times)), default=0
        )

    def is_authorized(self, request):
        return request.headers.get("Authorization") == f"Bearer {self.key}"

    def parse_request(self, request):
        """Return the images, the prompt and the parsed body of `request`."""
        raise NotImplementedError

    def build_success(self, predictions):
        raise NotImplementedError

    def build_error(self, name, message):
        """Return the service's response for the error `name`.

        The names are "credentials", "quota", "throttle", "server", "inside-200" (an error in a
        response with status 200), "bad-image", "bad-request" and "moderated".
        """
        raise NotImplementedError

    def format_labels(self, prediction):
        """Convert a result of `predict_labels` to the labels that the service returns."""
        return [prediction] if isinstance(prediction, str) else list(prediction)

    def validate_request(self, request, entry):
        """Return the name of an error that does not depend on the images, or None."""
        return None if self.is_authorized(request) else "credentials"

    def expire_token(self, request):
        """Return the error name for the fault "expired". Most services have no tokens."""
        return "server"

    def handle_request(self, request, arrival_time):
        """Return a `Response`, or "timeout" or "drop" to send none."""
        if request.path != self.base_path + self.path:
            return Response(404, {"error": {"message": "no such path"}})
        images, prompt, body = self.parse_request(request)
        hashes = tuple(hashlib.sha256(image).hexdigest() for image in images)
        entry = LogEntry(arrival_time, hashes, prompt, body)
        with self._lock:
            self.log.append(entry)
            self._in_flight_count += 1
            self.peak_concurrency = max(self.peak_concurrency, self._in_flight_count)
            fault = (
                self.validate_request(request, entry)
                or self._enforce_limits(entry)
                or self._inject_fault(entry)
            )
        try:
            self._closed.wait(self.latency)
            if isinstance(fault, Response):
                entry.fault = "scripted"
                return fault
            entry.fault = self.expire_token(request) if fault == "expired" else fault
            return self.build_failure(entry) if fault else self._classify_images(entry, images)
        finally:
            with self._lock:
                self._in_flight_count -= 1

    def classify_image(self, png, prompt):
        try:
            image = Image.open(BytesIO(png)).convert("RGB")
        except OSError:
            raise EmulatedServiceError("bad-image") from None
        min_size, max_size = self.image_size_range
        if (
            len(png) > self.max_image_bytes
            or min(image.size) < min_size
            or max(image.size) > max_size
        ):
            raise EmulatedServiceError("bad-image")
        return self.format_labels(self.predict_labels(image, prompt))

    def _classify_images(self, entry, images):
        try:
            entry.predictions = [self.classify_image(png, entry.prompt) for png in images]
        except EmulatedServiceError as error:
            entry.fault = str(error)
            return self.build_failure(entry)
        return self.build_success(entry.predictions)

    def _enforce_limits(self, entry):
        if self.quota is not None and self._billed_image_count + len(entry.images) > self.quota:
            return "quota"
        if self.rate:
            self._admission_times = [
                start for start in self._admission_times if start > entry.time - 1
            ]
            if len(self._admission_times) >= self.rate:
                return "throttle"
            self._admission_times.append(entry.time)
        return None

    def _inject_fault(self, entry):
        # Seeded by the request and its attempt number, so that thread order does not matter.
        request_key = (entry.images[0], entry.prompt)
        self._attempt_counts[request_key] += 1
        rng = random.Random(f"{self.seed} {request_key} {self._attempt_counts[request_key]}")
        fault = rng.choice(self.fault_kinds) if rng.random() < self.fault_rate else None
        if self.script:
            fault = self.script.pop(0)
        self._billed_image_count += 0 if fault else len(entry.images)
        return fault

    def build_failure(self, entry):
        fault = entry.fault
        if fault in ("timeout", "drop"):
            return fault
        if fault == "html":
            page = b"<html><body><h1>Bad gateway</h1></body></html>"
            return Response((200, 502)[len(self.log) % 2], page, {"Content-Type": "text/html"})
        if fault in ("echo", "credentials"):
            message = f"error for {' and '.join(self.secrets)}"
            return self.build_error("server" if fault == "echo" else fault, message)
        response = self.build_error(fault, f"emulated {fault}")
        if fault == "throttle" and self.retry_after is not None:
            response.headers["Retry-After"] = str(self.retry_after)
        return response


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), OSError):  # clients may disconnect at any time
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        arrival_time = time.monotonic()
        emulator = self.server.emulator
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        url = urlsplit(self.path)
        request = Request(url.path, dict(parse_qsl(url.query)), self.headers, body)
        is_aborted = emulator._closed.is_set() or len(body) < length
        response = "drop" if is_aborted else emulator.handle_request(request, arrival_time)
        if isinstance(response, Response):
            self._send_response(response)
            return
        while response == "timeout" and not emulator._closed.is_set():
            if select.select([self.connection], [], [], 0.1)[0]:  # the client has disconnected
                break
        self.close_connection = True

    do_GET = do_POST  # noqa: N815

    def _send_response(self, response):
        if isinstance(response.body, Iterator):
            framing = {"Transfer-Encoding": "chunked"}
            chunks = (
                b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in chain(response.body, [b""])
            )
        else:
            body = (
                response.body
                if isinstance(response.body, bytes)
                else json.dumps(response.body).encode()
            )
            framing, chunks = {"Content-Length": len(body)}, [body]
        self.send_response(response.status)
        for name, value in (
            {"Content-Type": "application/json"} | framing | response.headers
        ).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.writelines(chunks)

    def log_message(self, *_):
        pass
