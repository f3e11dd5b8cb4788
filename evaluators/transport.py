"""The base class of HTTP adapters, and helpers for validating responses.

An adapter validates each response before its SDK receives it, so that no SDK can retry a request.
"""

from contextlib import suppress
from functools import cached_property
from typing import Any

import httpx

from sea_eval.evaluators.faults import Fault, ServiceError, build_http_error
from sea_eval.evaluators.hosted import HostedAdapter, HostedSettingsT
from sea_eval.evaluators.http_client import HttpClient


class WiredAdapter(HostedAdapter[HostedSettingsT]):
    """A hosted adapter that sends its requests through the HTTP client `self.wire`."""

    @cached_property
    def wire(self) -> HttpClient:
        """An httpx client that applies `settings.timeout` and raises `ServiceError` on errors."""
        # Images and secrets for a loopback endpoint must not leave the machine through a proxy.
        use_proxy = not self.has_loopback_endpoint
        return HttpClient(self.settings.timeout, self.validate_response, use_proxy=use_proxy)

    def validate_response(self, response: httpx.Response) -> None:
        """Check a response for errors. Override this to classify a service's error codes.

        Args:
            response: The response, with its body already read.

        Raises:
            ServiceError: The response reports an error.
        """
        if not response.is_success:
            raise build_response_error(response)

    def close(self) -> None:
        if client := vars(self).pop("wire", None):
            client.close()


def build_response_error(response: httpx.Response, fault: Fault | None = None) -> ServiceError:
    """Build the error for `response`. By default its status code determines the category."""
    return build_http_error(response.status_code, response.text, response.headers, fault)


def parse_json_object(response: httpx.Response) -> dict[str, Any]:
    """Return the body of `response` as a JSON object.

    Raises:
        ServiceError: The body is anything else, such as a gateway's error page.
    """
    with suppress(ValueError):
        if isinstance(body := response.json(), dict):
            return body
    raise build_response_error(response)
