"""The HTTP client that every built-in hosted adapter and its SDK send requests through."""

import ssl
import time
import zlib
from collections.abc import Callable
from contextlib import closing
from contextvars import ContextVar
from functools import partial
from io import BytesIO
from typing import Any

import httpx
import requests
from requests.adapters import BaseAdapter

from sea_eval.errors import InputError
from sea_eval.evaluators.faults import Fault, ServiceError, build_http_error, iter_causes
from sea_eval.evaluators.hosted import before_write
from sea_eval.evaluators.redaction import register_secret

MAX_RESPONSE_BYTES = 8_000_000  # about five times the size of all ImageNet-21k scores
CONNECT_TIMEOUT_SECONDS = 5.0
WRITE_CHUNK_BYTES = 16_384  # the deadline is checked between chunks

# The monotonic time by which this thread's request must be complete.
_deadline: ContextVar[float] = ContextVar("deadline")


class HttpClient(httpx.Client):
    """An httpx client that verifies TLS, follows no redirects, and limits response size and time.

    Args:
        timeout_seconds: The timeout of a whole request, excluding any wait for the rate limit.
        validate_response: Called with each response; raises `ServiceError` for an error response.
        use_proxy: Whether to use the proxies that environment variables configure.

    Raises:
        InputError: The certificate file or a proxy named in the environment is invalid.
    """

    def __init__(
        self,
        timeout_seconds: float,
        validate_response: Callable[[httpx.Response], None],
        use_proxy: bool,
    ) -> None:
        try:
            ssl_context = httpx.create_ssl_context()
        except OSError as error:
            raise InputError(
                f"SSL_CERT_FILE must name a file of PEM certificates ({error}); fix or unset it"
            ) from None
        try:
            super().__init__(
                verify=ssl_context,
                trust_env=use_proxy,
                timeout=httpx.Timeout(
                    timeout_seconds, connect=min(timeout_seconds, CONNECT_TIMEOUT_SECONDS)
                ),
                limits=httpx.Limits(max_connections=None, max_keepalive_connections=None),
            )
        except (ImportError, ValueError, httpx.InvalidURL):
            # The message omits the value, because a proxy URL can contain a password.
            raise InputError(
                "ALL_PROXY, HTTPS_PROXY, HTTP_PROXY or NO_PROXY (upper or lower case) is invalid;"
                " a proxy URL must start with http://, https:// or, after"
                ' `pip install "httpx[socks]"`, socks5://'
            ) from None
        self._timeout_seconds = timeout_seconds
        self._validate_response = validate_response

    def send(self, request: httpx.Request, **_sdk_options: Any) -> httpx.Response:
        """Send `request` once, ignoring an SDK's options, and return the complete response.

        Raises:
            ServiceError: The request failed, or the response is a redirect or an error.
        """
        register_secret(
            request.headers.get("authorization", "")
        )  # SDKs derive tokens from API keys
        request.headers["Accept-Encoding"] = "gzip"  # can be decompressed with a size limit
        request.extensions = {"timeout": self.timeout.as_dict()}
        # Token requests do not count against the rate limit.
        request.extensions["trace"] = partial(_handle_trace_event, request.method == "POST")
        _deadline.set(time.monotonic() + self._timeout_seconds)
        try:
            with closing(super().send(request, stream=True, follow_redirects=False)) as streamed:
                response = _read_response(streamed)
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise _build_connection_error(error) from None
        except httpx.TimeoutException:
            raise ServiceError(
                Fault.PASSING, f"no response within timeout = {self._timeout_seconds:g} s"
            ) from None
        except httpx.RequestError as error:
            raise ServiceError(Fault.PASSING, f"connection lost: {error}") from None
        if response.has_redirect_location:
            location = response.headers["location"].partition("?")[0]
            raise build_http_error(
                response.status_code, f"redirects to {location}", response.headers
            )
        self._validate_response(response)
        return response

    def mount_session(self, session: requests.Session) -> requests.Session:
        """Route all requests of an SDK's `session` through this client, and return `session`."""
        session.trust_env = False  # otherwise ~/.netrc would replace the credentials
        for scheme in ("http://", "https://"):
            session.mount(scheme, RequestsAdapter(self))
        return session


class RequestsAdapter(BaseAdapter):
    """A transport adapter for the `requests` library that delegates to an `HttpClient`."""

    def __init__(self, client: HttpClient) -> None:
        super().__init__()
        self._client = client

    def send(self, request: Any, *_: Any, **_sdk_options: Any) -> requests.Response:
        httpx_response = self._client.send(
            httpx.Request(
                request.method, request.url, headers=dict(request.headers), content=request.body
            )
        )
        response = requests.Response()
        response.request, response.url = request, request.url
        response.status_code = httpx_response.status_code
        response.headers.update(httpx_response.headers)
        response.raw = BytesIO(httpx_response.content)
        return response

    def close(self) -> None:
        """Do nothing: the `WiredAdapter` that owns the client closes it."""


def _read_response(streamed: httpx.Response) -> httpx.Response:
    _check_response_size(int(streamed.headers.get("content-length", 0)))
    buffer = BytesIO()
    # Raw bytes, because httpx decompresses without a limit: kilobytes can expand to gigabytes.
    for chunk in streamed.iter_raw():
        buffer.write(chunk)
        _check_response_size(buffer.tell())
    body = buffer.getvalue()
    for encoding in streamed.headers.pop("content-encoding", "").lower().split(","):
        if encoding.strip() in ("gzip", "deflate"):
            body = _decompress_body(body)
    return httpx.Response(
        streamed.status_code, headers=streamed.headers, content=body, request=streamed.request
    )


def _decompress_body(compressed: bytes) -> bytes:
    decompressor = zlib.decompressobj(zlib.MAX_WBITS | 32)  # accepts gzip and zlib headers
    try:
        body = decompressor.decompress(compressed, MAX_RESPONSE_BYTES + 1)
    except zlib.error as error:
        raise ServiceError(Fault.PASSING, f"cannot decompress the response: {error}") from None
    _check_response_size(len(body))
    if compressed and (not decompressor.eof or decompressor.unused_data):
        raise ServiceError(
            Fault.PASSING, "the compressed response is truncated or has trailing data"
        )
    return body


def _check_response_size(byte_count: int) -> None:
    if byte_count > MAX_RESPONSE_BYTES:
        raise ServiceError(Fault.REJECTED, f"the response exceeds {MAX_RESPONSE_BYTES // 10**6} MB")


def _handle_trace_event(is_rate_limited: bool, event: str, details: dict[str, Any]) -> None:
    if event.endswith((".connect_tcp.complete", ".start_tls.complete")):
        _enforce_deadline(details["return_value"])
    elif is_rate_limited and event == "http11.send_request_headers.started":
        remaining_seconds = _deadline.get() - time.monotonic()
        before_write.get()()
        _deadline.set(time.monotonic() + remaining_seconds)


def _enforce_deadline(stream: Any) -> None:
    """Bound each operation of a new httpcore stream by the deadline of the request that uses it.

    httpx has a timeout per operation only, which a server resets with every byte that it transfers.
    """
    read, write, start_tls = stream.read, stream.write, stream.start_tls

    def write_chunks(buffer: bytes, timeout: float | None = None) -> None:
        for start in range(0, len(buffer), WRITE_CHUNK_BYTES):
            write(buffer[start : start + WRITE_CHUNK_BYTES], _limit_timeout(timeout))

    stream.write = write_chunks
    stream.read = lambda max_bytes, timeout=None: read(max_bytes, _limit_timeout(timeout))
    stream.start_tls = lambda ssl_context, server_hostname=None, timeout=None: start_tls(
        ssl_context, server_hostname, _limit_timeout(timeout)
    )


def _limit_timeout(timeout: float | None) -> float:
    """Return `timeout`, or the seconds until the deadline if that is less."""
    if (remaining_seconds := _deadline.get() - time.monotonic()) <= 0:
        raise httpx.TimeoutException("the request exceeded its deadline")
    return min(timeout or remaining_seconds, remaining_seconds)


def _build_connection_error(error: httpx.TransportError) -> ServiceError:
    if any(isinstance(cause, ssl.SSLCertVerificationError) for cause in iter_causes(error)):
        return ServiceError(
            Fault.SETUP,
            "the server's certificate is not trusted; for a private certificate authority, "
            f"set SSL_CERT_FILE to its certificate: {error}",
        )
    return ServiceError(Fault.UNREACHABLE, f"connection failed: {error}")
