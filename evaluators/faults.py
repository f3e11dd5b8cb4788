"""Request errors, classified into the categories that the retry policy acts on."""

import time
from collections.abc import Iterator, Mapping
from email.utils import mktime_tz, parsedate_tz
from enum import Enum, auto

from sea_eval.errors import InputError
from sea_eval.evaluators.answers import replace_surrogates
from sea_eval.evaluators.redaction import redact_secrets

MAX_MESSAGE_CHARACTERS = 300


class Fault(Enum):
    """The category of a request error, which determines the dispatcher's action."""

    PASSING = auto()  # transient error: retry
    THROTTLED = auto()  # rate limit exceeded: retry at a lower request rate
    UNREACHABLE = auto()  # connection failed: retry
    REJECTED = auto()  # invalid image: record a failure for this image only
    MODERATED = auto()  # blocked by content moderation: record a refusal for this image
    QUOTA = auto()  # quota or balance exhausted: stop
    CREDENTIALS = auto()  # authentication failed: stop
    SETUP = auto()  # invalid URL, model or certificate: stop


_FAULT_BY_HTTP_STATUS = {
    429: Fault.THROTTLED,
    402: Fault.QUOTA,
    **dict.fromkeys((401, 403, 407), Fault.CREDENTIALS),
    **dict.fromkeys((400, 413, 415, 422), Fault.REJECTED),
    **dict.fromkeys((408, 409, 425), Fault.PASSING),
}


class ServiceError(Exception):
    """Raised by a hosted adapter when an entire request fails.

    Args:
        fault: The error category.
        detail: The error message. It is redacted and truncated to one line.
        retry_after: The delay in seconds that the service requests before a retry.
    """

    def __init__(self, fault: Fault, detail: str, retry_after: float = 0.0) -> None:
        super().__init__(truncate_message(detail))
        self.fault = fault
        self.retry_after = retry_after


def truncate_message(message: str) -> str:
    """Redact `message`, and truncate it to one line of `MAX_MESSAGE_CHARACTERS`.

    Redaction comes first, because a truncated secret would no longer match.
    """
    # `maxsplit` bounds the work, since `message` may be an entire response body.
    line = " ".join(redact_secrets(message).split(maxsplit=MAX_MESSAGE_CHARACTERS))
    line = replace_surrogates(line)
    return line if len(line) <= MAX_MESSAGE_CHARACTERS else f"{line[:MAX_MESSAGE_CHARACTERS]}…"


def build_http_error(
    status_code: int, detail: str, headers: Mapping[str, str], fault: Fault | None = None
) -> ServiceError:
    """Build the error for an HTTP response.

    Args:
        status_code: The HTTP status code.
        detail: The error message, usually the response body.
        headers: The response headers, from which `retry-after` is read.
        fault: The category given by the service's error code. By default it is derived from
            `status_code`.
    """
    default_fault = Fault.SETUP if 300 <= status_code < 500 else Fault.PASSING
    return ServiceError(
        fault or _FAULT_BY_HTTP_STATUS.get(status_code, default_fault),
        f"HTTP {status_code} {detail}",
        _parse_retry_after(headers.get("retry-after", "")),
    )


def convert_to_service_error(error: BaseException) -> ServiceError:
    """Convert an adapter's exception to a new `ServiceError`.

    The result has no exception chain, because chained exceptions may contain secrets.
    """
    for cause in iter_causes(error):  # SDKs wrap the exceptions of the HTTP client
        if isinstance(cause, ServiceError):
            return ServiceError(cause.fault, str(cause), cause.retry_after)
        if isinstance(cause, InputError):
            return ServiceError(Fault.SETUP, str(cause))
        if isinstance(cause, ConnectionRefusedError):
            return ServiceError(Fault.UNREACHABLE, str(cause))
    # Usually a response that cannot be parsed, such as a gateway's HTML page.
    return ServiceError(Fault.PASSING, f"invalid response ({type(error).__name__}: {error})")


def iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error` and every exception in its chain, outermost first."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _parse_retry_after(header: str) -> float:
    """Return the delay in seconds for a Retry-After header, which is a number or a date."""
    if header.replace(".", "", 1).isdecimal():
        return float(header)
    date = parsedate_tz(header)
    return max(0.0, mktime_tz(date) - time.time()) if date else 0.0
