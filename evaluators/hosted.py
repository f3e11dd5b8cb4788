"""Settings and the base class for targets that are queried over the network."""

import hashlib
import ipaddress
import math
import re
from collections.abc import Callable, Collection
from contextvars import ContextVar
from typing import Annotated, ClassVar, TypeVar
from urllib.parse import parse_qsl, quote, urlsplit

from pydantic import AfterValidator, ConfigDict, Field, JsonValue

from sea_eval.errors import InputError
from sea_eval.evaluators.adapter import Adapter, TargetSettings
from sea_eval.evaluators.masking import SECRET_REFERENCE, URL_ORIGIN, list_private_values
from sea_eval.evaluators.redaction import register_secret
from sea_eval.evaluators.secrets import Secrets

MAX_DEFAULT_CONCURRENCY = 64

# The dispatcher's rate-limit callback. The HTTP client calls it just before writing a request.
before_write: ContextVar[Callable[[], None]] = ContextVar("before_write", default=lambda: None)

# Names of headers and parameters whose values are likely to be credentials.
_CREDENTIAL_NAME = re.compile(
    r"auth|secret|passw|cookie|credential|signature|^sig$|^code$"
    r"|(?<!stop_)(?<![be]os_)(?<!pad_)token(?!s$|s_|iz)"  # excludes language-model tokens
    r"|(?<!cache_)key(?:[-_]?(?:id|\d+))?$|(?:api|access)[-_]?key",
    re.IGNORECASE,
)
# A value of this form is not a class name, so it can be redacted from labels and text too.
_TOKEN_FORM = re.compile(r"(?=.*\d)[^\s,]{16,}")
_URL_HINT = "must be a URL such as https://host/path or http://127.0.0.1:8000"


def reject_inline_credentials(value: JsonValue, hint: str, name: str = "") -> None:
    """Check recursively that a setting contains no literal credential.

    Args:
        value: The setting's value.
        hint: The end of the error message, which explains how to refer to a secret instead.
        name: The dict key under which `value` is stored.

    Raises:
        ValueError: A string without a secret reference is stored under a credential's name.
    """
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else ((name, v) for v in value):
            reject_inline_credentials(item, hint, key)
    elif (
        isinstance(value, str)
        and _CREDENTIAL_NAME.search(name)
        and not SECRET_REFERENCE.search(value)
    ):
        raise ValueError(f"{name} is a literal credential; move it to secrets.toml, {hint}")


def is_loopback(host: str) -> bool:
    """Return whether `host` is "localhost" or a loopback IP address."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _is_valid_url(url: str) -> bool:
    import httpx  # deferred, so that audits of local targets do not load it

    try:
        httpx.URL(url)
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except (ValueError, httpx.InvalidURL):
        return False
    return is_valid and " " not in url and url.isprintable()


def _validate_endpoint(url: str) -> str:
    # The messages omit `url`, because it may contain credentials.
    example = re.sub(rf"^{SECRET_REFERENCE.pattern}(?=/|$)", "https://host", url)
    if not _is_valid_url(example := SECRET_REFERENCE.sub("1", example)):
        raise ValueError(_URL_HINT)
    if "@" in urlsplit(example).netloc:
        raise ValueError(
            "must not contain credentials before the host; move them to secrets.toml, and refer to "
            "them in `headers` (kind http) or `key` (openai)"
        )
    for name, value in parse_qsl(urlsplit(url).query):
        reject_inline_credentials(value, 'and refer to such credentials as "${MY_TOKEN}"', name)
    return url


def _expand_endpoint(url: str, secrets: Secrets) -> str:
    """Replace each secret reference in `url`, percent-encoding those in the path and the query."""

    def resolve_secret(reference: re.Match[str]) -> str:
        value, prefix = secrets.require(reference[1]), url[: reference.start()]
        if URL_ORIGIN.fullmatch(prefix):
            return value
        encoded = quote(value, safe="" if "?" in prefix else "/:@=+")
        register_secret(encoded)
        return encoded

    return SECRET_REFERENCE.sub(resolve_secret, url)


Endpoint = Annotated[str, AfterValidator(_validate_endpoint)]
RequestRate = Annotated[float, Field(gt=0, strict=True)]
Seconds = Annotated[float, Field(gt=0, le=3600, strict=True)]


class HostedSettings(TargetSettings):
    """The keys that every hosted target accepts."""

    model_config = ConfigDict(hide_input_in_errors=True)

    OPERATIONAL_KEYS: ClassVar[frozenset[str]] = TargetSettings.OPERATIONAL_KEYS | {
        "requests_per_second",
        "concurrency",
        "timeout",
        "backoff",
        "max_queries",
        "max_queries_per_month",
        "price_per_1000",
    }

    endpoint: Endpoint
    requests_per_second: RequestRate = 5.0
    concurrency: int | None = Field(None, ge=1, le=256, strict=True)  # default: from the rate
    timeout: Seconds = 30.0
    backoff: Seconds = 0.5  # the delay before the first retry; later delays are multiples of it
    max_queries: int | None = Field(None, ge=1, strict=True)
    max_queries_per_month: int | None = Field(None, ge=1, strict=True)
    price_per_1000: float | None = Field(None, ge=0, strict=True)


HostedSettingsT = TypeVar("HostedSettingsT", bound=HostedSettings)


class HostedAdapter(Adapter[HostedSettingsT]):
    """Base class of targets that are queried with rate limits and retries, from several threads.

    `ask` sends one request and never retries it. If the request fails, it raises `ServiceError`.
    Within a batch, status FAILED marks a rejected image and UNREACHED marks an image to retry.

    Attributes:
        charges_for_queries: Whether the service is billed even if no price is configured.
        max_batch_bytes: The maximum total size of the PNG files in one request, which also
            limits a single image.
        slow_response_seconds: The latency of a slow response, which sets the default concurrency.
        credentials_hint: What the user should check if the service rejects the credentials.
        private_values: The settings' values that error messages must not quote, because they may
            be credentials. Set by `resolve_settings`.
    """

    settings_type: ClassVar[type[TargetSettings]] = HostedSettings
    charges_for_queries: bool = False
    max_batch_bytes: float = math.inf
    slow_response_seconds: float = 1.5
    credentials_hint: str = "the target's API key"
    private_values: Collection[str] = ()
    _credential_hash = _configured_host = ""

    @property
    def host(self) -> str:
        """The host and port that receive the images, with any secret reference unexpanded."""
        return self._configured_host or self.resolved_host

    @property
    def resolved_host(self) -> str:
        """The host and port of `settings.endpoint`. It may contain a secret; do not store it."""
        return urlsplit(self.settings.endpoint).netloc or self.settings.endpoint.partition("/")[0]

    @property
    def has_loopback_endpoint(self) -> bool:
        """Whether the endpoint is on this machine."""
        return is_loopback(urlsplit(self.settings.endpoint).hostname or "")

    @property
    def is_paid(self) -> bool:
        """Whether queries cost money."""
        return self.charges_for_queries or bool(self.settings.price_per_1000)

    @property
    def concurrency(self) -> int:
        """The maximum number of requests in flight.

        The default sustains `requests_per_second` at a latency of `slow_response_seconds`.
        """
        required = math.ceil(self.settings.requests_per_second * self.slow_response_seconds) + 1
        return self.settings.concurrency or min(required, MAX_DEFAULT_CONCURRENCY)

    @property
    def rate_limit_key(self) -> tuple[str, str]:
        """The host and the credential's hash. Targets with equal values share one rate limit."""
        return self.resolved_host, self._credential_hash

    def resolve_settings(self, secrets: Secrets) -> None:
        """Expand the secret references in `settings.endpoint`. Called before `connect`.

        Raises:
            InputError: A secret is missing, or the expanded endpoint is not a URL.
        """
        self._configured_host = self.host
        endpoint = _expand_endpoint(self.settings.endpoint, secrets)
        if not _is_valid_url(endpoint):
            raise InputError(f"endpoint, with its secrets expanded, {_URL_HINT}")
        self.settings = self.settings.model_copy(update={"endpoint": endpoint})
        section = self.settings.model_dump(mode="json")
        self.private_values = list_private_values(section)
        # A request body may list class names of any form.
        for value in list_private_values(section | {"template": None, "extra": None}):
            if _TOKEN_FORM.fullmatch(value):
                register_secret(value)

    def register_credential(self, credential: str) -> None:
        """Record the credential that the service attributes requests to. Call this in `connect`."""
        self._credential_hash = hashlib.sha256(credential.encode()).hexdigest()
