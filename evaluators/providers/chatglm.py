"""Adapter for Zhipu's GLM vision-language models, using the zhipuai SDK."""

from typing import Any

import httpx
from pydantic import field_validator

from sea_eval.errors import InputError
from sea_eval.evaluators.adapter import TargetFacts
from sea_eval.evaluators.faults import Fault
from sea_eval.evaluators.hosted import Endpoint
from sea_eval.evaluators.prompts import NonEmptyString
from sea_eval.evaluators.providers.chat import DECODING_SEED, ChatAdapter, ChatSettings
from sea_eval.evaluators.secrets import Secrets
from sea_eval.evaluators.transport import build_response_error, parse_json_object

_CODES_BY_FAULT = {
    Fault.THROTTLED: (1302, 1303, 1305),
    Fault.PASSING: (1120, 1234),
    Fault.QUOTA: (1113, 1304, 1308, 1309),
    Fault.CREDENTIALS: (1000, 1001, 1002, 1003, 1004, 1110, 1111, 1112, 1121, 1220),
    Fault.SETUP: (1211,),
    Fault.MODERATED: (1301,),
    Fault.REJECTED: (1210, 1214),
}
_FAULT_BY_CODE = {str(code): fault for fault, codes in _CODES_BY_FAULT.items() for code in codes}


class ChatGlmSettings(ChatSettings):
    """The keys of a target of kind `chatglm`."""

    endpoint: Endpoint = "https://open.bigmodel.cn/api/paas/v4"
    model: NonEmptyString = "glm-4.6v"

    @field_validator("model")
    @classmethod
    def _require_upload_support(cls, model: str) -> str:
        if model.lower() == "glm-4v-flash":
            raise ValueError("glm-4v-flash accepts images only by URL; use glm-4.6v-flash")
        return model


class ChatGlm(ChatAdapter[ChatGlmSettings]):
    """Zhipu's hosted GLM vision-language models; requires the `chatglm` extra."""

    settings_type = ChatGlmSettings
    charges_for_queries = True
    max_batch_bytes = 4_999_999
    credentials_hint = "ZHIPUAI_API_KEY"

    def connect(self, secrets: Secrets) -> TargetFacts:
        try:
            from zhipuai import ZhipuAI
        except ImportError as error:
            raise InputError(
                f'kind "chatglm" requires the zhipuai package ({error}); '
                'run `pip install ".[chatglm]"` in the sea-eval clone'
            ) from None
        api_key = secrets.require("ZHIPUAI_API_KEY")
        self.register_credential(api_key)
        self._client = ZhipuAI(
            api_key=api_key, base_url=self.settings.endpoint, max_retries=0, http_client=self.wire
        )
        return TargetFacts()

    def request_completion(self, messages: list[Any]) -> Any:
        # Models after glm-4v enable thinking by default, which can consume all of `max_tokens`.
        supports_thinking = not self.settings.model.lower().startswith("glm-4v")
        completion = self._client.chat.completions.create(
            model=self.settings.model,
            messages=messages,
            do_sample=False,
            seed=DECODING_SEED,
            max_tokens=self.settings.max_tokens,
            thinking={"type": "disabled"} if supports_thinking else None,
            extra_body=self.settings.extra,
        )
        return completion.choices[0].model_dump(warnings=False)

    def validate_response(self, response: httpx.Response) -> None:
        error = parse_json_object(response).get("error")
        if error or not response.is_success:
            code = error.get("code") if isinstance(error, dict) else None
            raise build_response_error(response, _FAULT_BY_CODE.get(str(code)))
