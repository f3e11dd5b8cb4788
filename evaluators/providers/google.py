"""Adapter for Google Cloud Vision label detection, using the REST transport of its SDK."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
import requests
from pydantic import Field

from sea_eval.errors import InputError
from sea_eval.evaluators.adapter import TargetFacts
from sea_eval.evaluators.answers import Answer, Label, Prompt, Status, ranking
from sea_eval.evaluators.faults import Fault, ServiceError
from sea_eval.evaluators.hosted import Endpoint, HostedSettings, RequestRate
from sea_eval.evaluators.redaction import register_secret
from sea_eval.evaluators.secrets import Secrets
from sea_eval.evaluators.transport import WiredAdapter, build_response_error, parse_json_object

API_KEY_SECRET = "GOOGLE_API_KEY"
CREDENTIALS_FILE_SECRET = "GOOGLE_APPLICATION_CREDENTIALS"

# google.rpc status codes in the error of a single image. All other codes are retried.
_INVALID_IMAGE_CODES = (3, 9, 11)
_BATCH_FAULT_BY_CODE = {7: Fault.CREDENTIALS, 16: Fault.CREDENTIALS, 8: Fault.THROTTLED}


class GoogleSettings(HostedSettings):
    """The keys of a target of kind `google`."""

    endpoint: Endpoint = "https://vision.googleapis.com"
    requests_per_second: RequestRate = 1.5  # 1,440 images a minute; the quota is 1,800
    max_labels: int = Field(10, ge=1, le=100, strict=True)


class GoogleVision(WiredAdapter[GoogleSettings]):
    """Google Cloud Vision label detection."""

    settings_type = GoogleSettings
    form = "ranking"
    charges_for_queries = True
    batch_size = 16
    max_batch_bytes = 7_400_000  # 10 MB as JSON
    slow_response_seconds = 3.0
    credentials_hint = (
        f"{API_KEY_SECRET} or {CREDENTIALS_FILE_SECRET}, and that the Vision API is enabled"
    )

    def connect(self, secrets: Secrets) -> TargetFacts:
        credentials = self._load_credentials(secrets)
        from google.auth.transport.requests import AuthorizedSession, Request
        from google.cloud.vision import ImageAnnotatorClient

        self._client = ImageAnnotatorClient(
            credentials=credentials,  # always explicit, so that the SDK probes no metadata server
            transport="rest",
            client_options={"api_endpoint": self.settings.endpoint.rstrip("/")},
        )
        session = getattr(self._client.transport, "_session", None)
        if not isinstance(session, AuthorizedSession) or not hasattr(session, "_auth_request"):
            raise InputError(
                "the installed google-cloud-vision is not supported; install version 3.16"
            )
        # The SDK's debug records contain entire images and responses in unredacted fields.
        logging.getLogger(type(self._client.transport).__module__).setLevel(logging.INFO)
        self.wire.mount_session(session)
        session._auth_request = Request(self.wire.mount_session(requests.Session()))
        return TargetFacts()

    def ask(self, images: Sequence[bytes], prompt: Prompt | None) -> list[Answer]:
        # Without an explicit feature, every feature is run and billed.
        features = [{"type_": "LABEL_DETECTION", "max_results": self.settings.max_labels}]
        batch = {"requests": [{"image": {"content": png}, "features": features} for png in images]}
        responses = self._client.batch_annotate_images(batch, retry=None).responses
        faults = {_BATCH_FAULT_BY_CODE.get(response.error.code) for response in responses}
        if len(faults) == 1 and (fault := faults.pop()):
            raise ServiceError(fault, responses[0].error.message)
        return [_parse_image_response(response) for response in responses]

    def validate_response(self, response: httpx.Response) -> None:
        error = parse_json_object(response).get("error")
        if response.is_success and not error:
            return
        if "BILLING_DISABLED" in response.text:
            raise build_response_error(response, Fault.QUOTA)
        # Both an invalid API key and a rejected OAuth token request are reported as HTTP 400.
        is_token_error = isinstance(error, str)
        is_key_error = "API_KEY_" in response.text or "API key" in response.text
        is_unauthorized = response.status_code == 400 and (is_token_error or is_key_error)
        raise build_response_error(response, Fault.CREDENTIALS if is_unauthorized else None)

    def _load_credentials(self, secrets: Secrets) -> Any:
        if api_key := secrets.get(API_KEY_SECRET):
            from google.auth.api_key import Credentials

            self.register_credential(api_key)
            return Credentials(api_key)  # type: ignore[no-untyped-call]
        if path := secrets.get_path(CREDENTIALS_FILE_SECRET):
            self.register_credential(str(path.resolve()))
            return _read_credentials_file(path)
        raise secrets.build_missing_error(f"{API_KEY_SECRET} (or {CREDENTIALS_FILE_SECRET})")


def _read_credentials_file(path: Path) -> Any:
    from google.oauth2 import credentials, service_account

    constructors: dict[str, Any] = {
        "service_account": service_account.Credentials.from_service_account_info,
        "authorized_user": credentials.Credentials.from_authorized_user_info,
    }
    with suppress(Exception):
        account_info = json.loads(path.read_bytes())
        for name in ("private_key", "client_secret", "refresh_token"):
            register_secret(account_info.get(name, ""))
        return constructors[account_info["type"]](account_info)
    # The error has no chain and omits `path`: some users supply the file's content as its path.
    raise InputError(
        f"{CREDENTIALS_FILE_SECRET} must be the path of a service account's or gcloud user's "
        "JSON file"
    )


def _parse_image_response(response: Any) -> Answer:
    if code := response.error.code:
        status = Status.FAILED if code in _INVALID_IMAGE_CODES else Status.UNREACHED
        return Answer(status, detail=f"code {code}: {response.error.message}")
    return ranking(
        Label(label.description, label.mid or None, label.score)
        for label in response.label_annotations
    )
