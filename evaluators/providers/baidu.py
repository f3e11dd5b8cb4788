"""Adapter for Baidu general object and scene recognition, using the baidu-aip SDK."""

import threading
import warnings
from collections.abc import Sequence
from typing import Any

import httpx
import requests

from sea_eval.errors import InputError
from sea_eval.evaluators.adapter import TargetFacts
from sea_eval.evaluators.answers import Answer, Label, Prompt, ranking
from sea_eval.evaluators.faults import Fault
from sea_eval.evaluators.hosted import Endpoint, HostedSettings, RequestRate
from sea_eval.evaluators.redaction import register_secret
from sea_eval.evaluators.secrets import Secrets
from sea_eval.evaluators.transport import WiredAdapter, build_response_error, parse_json_object

TOKEN_PATH = "/oauth/2.0/token"
RECOGNITION_PATH = "/rest/2.0/image-classify/v2/advanced_general"
INVALID_TOKEN_CODES = (110, 111)
MAX_CONSECUTIVE_TOKEN_REJECTIONS = 4  # at this count, the credentials are considered invalid

_FAULT_BY_CODE = {
    **dict.fromkeys((4, 18), Fault.THROTTLED),
    **dict.fromkeys((17, 19), Fault.QUOTA),
    **dict.fromkeys((6, 14, 100), Fault.CREDENTIALS),
    **dict.fromkeys((3, 216100, 216101, 216102), Fault.SETUP),
    **dict.fromkeys((216200, 216201, 216202), Fault.REJECTED),
}


class BaiduSettings(HostedSettings):
    """The keys of a target of kind `baidu`."""

    endpoint: Endpoint = "https://aip.baidubce.com"
    requests_per_second: RequestRate = 2.0


class BaiduVision(WiredAdapter[BaiduSettings]):
    """Baidu general object and scene recognition, which returns Chinese labels."""

    settings_type = BaiduSettings
    form = "ranking"
    charges_for_queries = True
    max_batch_bytes = 6_000_000  # 8 MB in base64
    credentials_hint = (
        "BAIDU_API_KEY and BAIDU_SECRET_KEY, and that their app may use image recognition"
    )

    def connect(self, secrets: Secrets) -> TargetFacts:
        api_key, secret_key = secrets.require("BAIDU_API_KEY"), secrets.require("BAIDU_SECRET_KEY")
        with warnings.catch_warnings():  # the import disables TLS warnings for the whole process
            from aip import AipImageClassify

        self.register_credential(api_key)
        self._client = AipImageClassify("", api_key, secret_key)
        self._fetch_token = self._client._auth
        self._token_lock = threading.Lock()
        self._token_rejection_count = 0
        base_url = self.settings.endpoint.rstrip("/")
        session = self.wire.mount_session(requests.Session())  # the SDK's does not verify TLS
        patches = {
            "s": session,
            "_AipBase__client": session,
            "_AipBase__accessTokenUrl": base_url + TOKEN_PATH,
            "_AipImageClassify__advancedGeneralUrl": base_url + RECOGNITION_PATH,
            "_auth": self._get_token,
            "_authObj": {},
            "_isPermission": lambda _: True,  # prevents a permanent switch to signed requests
        }
        for name, value in patches.items():
            if not hasattr(self._client, name):
                raise InputError(
                    f"the installed baidu-aip has no attribute {name}; install baidu-aip==4.16.13"
                )
            setattr(self._client, name, value)
        return TargetFacts()

    def ask(self, images: Sequence[bytes], prompt: Prompt | None) -> list[Answer]:
        [png] = images
        body = self._client.advancedGeneral(png)
        results = [] if body.get("result_num") == 0 else body["result"]
        self._token_rejection_count = 0
        labels = (Label(result["keyword"], score=float(result["score"])) for result in results)
        return [ranking(label for label in labels if label.name.strip())]

    def validate_response(self, response: httpx.Response) -> None:
        body = parse_json_object(response)
        if response.url.path.endswith(TOKEN_PATH):
            for name in ("access_token", "refresh_token", "session_key", "session_secret"):
                register_secret(str(body.get(name, "")))
            if not body.get("access_token"):
                is_rejected = body.get("error") == "invalid_client" or response.status_code == 400
                raise build_response_error(response, Fault.CREDENTIALS if is_rejected else None)
        elif (code := body.get("error_code")) in INVALID_TOKEN_CODES:
            self._invalidate_token(response.url.params["access_token"])
            can_retry = self._token_rejection_count < MAX_CONSECUTIVE_TOKEN_REJECTIONS
            raise build_response_error(response, Fault.PASSING if can_retry else Fault.CREDENTIALS)
        elif code or not response.is_success:
            raise build_response_error(response, _FAULT_BY_CODE.get(code or 0))

    def _get_token(self) -> Any:
        with self._token_lock:  # all threads share one token request
            return self._fetch_token()

    def _invalidate_token(self, token: str) -> None:
        with self._token_lock:
            if self._client._authObj.get("access_token") == token:
                self._client._authObj = {}
                self._token_rejection_count += 1
