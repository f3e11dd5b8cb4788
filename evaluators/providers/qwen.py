"""Adapter for Alibaba's Qwen vision-language models, using the DashScope SDK."""

import os
from typing import Any

import httpx

from sea_eval.errors import InputError
from sea_eval.evaluators.adapter import TargetFacts
from sea_eval.evaluators.faults import Fault
from sea_eval.evaluators.hosted import Endpoint
from sea_eval.evaluators.prompts import NonEmptyString
from sea_eval.evaluators.providers.chat import DECODING_SEED, ChatAdapter, ChatSettings
from sea_eval.evaluators.secrets import Secrets
from sea_eval.evaluators.transport import build_response_error, parse_json_object

_FAULT_BY_CODE = {
    **dict.fromkeys(("Arrearage", "PrepaidBillOverdue", "PostpaidBillOverdue"), Fault.QUOTA),
    **dict.fromkeys(("CommodityNotPurchased", "AllocationQuota.FreeTierOnly"), Fault.QUOTA),
    **dict.fromkeys(("DataInspectionFailed", "IPInfringementSuspect"), Fault.MODERATED),
    "InvalidApiKey": Fault.CREDENTIALS,
    "ModelNotFound": Fault.SETUP,
}


class QwenSettings(ChatSettings):
    """The keys of a target of kind `qwen`."""

    endpoint: Endpoint = "https://dashscope.aliyuncs.com/api/v1"
    model: NonEmptyString = "qwen3-vl-plus"


class Qwen(ChatAdapter[QwenSettings]):
    """Alibaba's Qwen vision-language models, hosted on DashScope."""

    settings_type = QwenSettings
    charges_for_queries = True
    max_batch_bytes = 7_400_000  # 10 MB as a data URL
    credentials_hint = "DASHSCOPE_API_KEY, and that `endpoint` is in the key's region"

    def connect(self, secrets: Secrets) -> TargetFacts:
        api_key = secrets.require("DASHSCOPE_API_KEY")
        if os.environ.get("DASHSCOPE_DEV_MOCK"):
            raise InputError("DASHSCOPE_DEV_MOCK makes the SDK return mock responses; unset it")
        from dashscope import Client

        self.register_credential(api_key)
        self._client = Client(
            api_key=api_key,
            base_url=self.settings.endpoint,
            protocol="native",
            max_retries=0,
            http_client=self.wire,
        )
        return TargetFacts()

    def request_completion(self, messages: list[Any]) -> Any:
        decoding = {"temperature": 0, "top_k": 1, "seed": DECODING_SEED}
        response = self._client.multimodal.chat.create(
            model=self.settings.model,
            messages=messages,
            parameters={**decoding, "max_tokens": self.settings.max_tokens, **self.settings.extra},
            raw=True,
        )
        return response.json()["output"]["choices"][0]

    def validate_response(self, response: httpx.Response) -> None:
        body = parse_json_object(response)
        code = str(body.get("code") or "")
        if code.startswith("Throttling"):
            # AllocationQuota is the per-minute token limit, unless the message says "free".
            is_exhausted = "Allocation" in code and "free" in str(body.get("message")).lower()
            raise build_response_error(response, Fault.QUOTA if is_exhausted else Fault.THROTTLED)
        if code or not response.is_success:
            raise build_response_error(response, _FAULT_BY_CODE.get(code))
