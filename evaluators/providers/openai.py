"""Adapter for servers that implement OpenAI's chat completions API."""

import re
from typing import Any

import httpx
from pydantic import field_validator

from sea_eval.evaluators.adapter import TargetFacts
from sea_eval.evaluators.faults import Fault
from sea_eval.evaluators.hosted import RequestRate, Seconds
from sea_eval.evaluators.providers.chat import DECODING_SEED, ChatAdapter, ChatSettings
from sea_eval.evaluators.secrets import Secrets
from sea_eval.evaluators.transport import build_response_error, parse_json_object

_FAULT_BY_CODE = {
    **dict.fromkeys(
        ("content_filter", "content_policy_violation", "data_inspection_failed"), Fault.MODERATED
    ),
    **dict.fromkeys(("insufficient_quota", "billing_hard_limit_reached", "Arrearage"), Fault.QUOTA),
    **dict.fromkeys(("model_not_found", "unsupported_parameter", "unsupported_value"), Fault.SETUP),
    "invalid_api_key": Fault.CREDENTIALS,
}


class OpenAiSettings(ChatSettings):
    """The keys of a target of kind `openai`."""

    requests_per_second: RequestRate = 2.0
    timeout: Seconds = 120.0  # a local server may have to load the model first
    key: str | None = None  # no default, so that no API key is sent to an unintended host

    @field_validator("key")
    @classmethod
    def _validate_secret_name(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
            raise ValueError(
                'must be the name of a secret, such as "OPENAI_API_KEY", not its value'
            )
        return name


class OpenAiCompatible(ChatAdapter[OpenAiSettings]):
    """A vision-language model served through OpenAI's chat API, such as by vLLM or Ollama."""

    settings_type = OpenAiSettings

    def __init__(self, settings: OpenAiSettings) -> None:
        super().__init__(settings)
        self.charges_for_queries = not self.has_loopback_endpoint
        self.credentials_hint = settings.key or "`key`, which names the secret to send"

    def connect(self, secrets: Secrets) -> TargetFacts:
        api_key = secrets.require(self.settings.key) if self.settings.key else ""
        self.register_credential(api_key)
        self.wire.headers.update({"Authorization": f"Bearer {api_key}"} if api_key else {})
        base_url = httpx.URL(self.settings.endpoint)
        base_path = base_url.path.rstrip("/").removesuffix("/chat/completions")
        self._url = base_url.copy_with(path=f"{base_path}/chat/completions")
        return TargetFacts()

    def request_completion(self, messages: list[Any]) -> Any:
        body = {
            "model": self.settings.model,
            "messages": messages,
            "temperature": 0,
            "seed": DECODING_SEED,
            "max_tokens": self.settings.max_tokens,
            **self.settings.extra,
        }
        if "max_completion_tokens" in body:  # replaces `max_tokens`, which some models reject
            del body["max_tokens"]
        return self.wire.post(self._url, json=body).json()["choices"][0]

    def validate_response(self, response: httpx.Response) -> None:
        body = parse_json_object(response)
        if response.is_success and not body.get("error"):
            return
        error = body["error"] if isinstance(body.get("error"), dict) else body
        code = str(error.get("code"))
        if code == "insufficient_quota" and self.resolved_host.endswith(".aliyuncs.com"):
            # DashScope uses this code for its per-minute limit.
            raise build_response_error(response, Fault.THROTTLED)
        raise build_response_error(response, _FAULT_BY_CODE.get(code))
