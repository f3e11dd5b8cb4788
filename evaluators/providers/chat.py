"""Settings, request messages and response parsing shared by hosted vision-language models."""

import base64
import json
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from pydantic import JsonValue, field_validator

from sea_eval.evaluators.answers import Answer, Prompt, Status
from sea_eval.evaluators.faults import Fault, ServiceError
from sea_eval.evaluators.hosted import (
    HostedSettings,
    RequestRate,
    Seconds,
    reject_inline_credentials,
)
from sea_eval.evaluators.masking import SECRET_REFERENCE
from sea_eval.evaluators.prompts import NonEmptyString, PromptedSettings, build_text_response
from sea_eval.evaluators.transport import WiredAdapter

DECODING_SEED = 1


class ChatSettings(HostedSettings, PromptedSettings):
    """The keys that every hosted vision-language model accepts."""

    model: NonEmptyString
    requests_per_second: RequestRate = 1.0
    timeout: Seconds = 45.0
    extra: dict[str, JsonValue] = {}  # noqa: RUF012  # adds or overrides request parameters

    @field_validator("extra")
    @classmethod
    def _reject_secrets(cls, extra: dict[str, JsonValue]) -> dict[str, JsonValue]:
        reject_inline_credentials(
            extra, "as the secret that this kind reads (for openai, the secret named by `key`)"
        )
        if SECRET_REFERENCE.search(json.dumps(extra)):
            raise ValueError("is sent verbatim and cannot refer to a secret; remove the ${...}")
        return extra


ChatSettingsT = TypeVar("ChatSettingsT", bound=ChatSettings)


class ChatAdapter(WiredAdapter[ChatSettingsT]):
    """Base class of adapters that send one image and one prompt as a chat message."""

    form = "text"
    slow_response_seconds = 4.0

    @property
    def prompts(self) -> tuple[Prompt, ...]:
        return self.settings.resolved_prompts

    def ask(self, images: Sequence[bytes], prompt: Prompt | None) -> list[Answer]:
        assert prompt
        [png] = images
        data_url = f"data:image/png;base64,{base64.b64encode(png).decode()}"
        content = [
            {"type": "image_url", "image_url": {"url": data_url}},
            {"type": "text", "text": prompt.text},
        ]
        return [_parse_choice(self.request_completion([{"role": "user", "content": content}]))]

    @abstractmethod
    def request_completion(self, messages: list[Any]) -> Any:
        """Send one chat completion request.

        Args:
            messages: The conversation, in OpenAI's format.

        Returns:
            The first choice as parsed JSON, with the keys `message` and `finish_reason`.

        Raises:
            ServiceError: The request failed.
        """


def _parse_choice(choice: Mapping[str, Any]) -> Answer:
    finish_reason = choice.get("finish_reason")
    if finish_reason in ("sensitive", "content_filter"):
        return Answer(Status.REFUSED, detail=f"blocked by content moderation ({finish_reason})")
    if finish_reason in ("network_error", "error", "abort"):
        raise ServiceError(Fault.PASSING, f"generation failed with finish_reason {finish_reason}")
    message = choice["message"]
    if refusal := message.get("refusal"):
        return Answer(Status.REFUSED, detail=str(refusal))
    content = message.get("content") or ""
    if not isinstance(content, str):
        content = "".join(part.get("text", "") for part in content)
    return build_text_response(content, is_truncated=finish_reason == "length")
