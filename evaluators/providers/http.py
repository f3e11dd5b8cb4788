"""Adapter for a custom HTTP endpoint that accepts an image and returns labels as JSON."""

import base64
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import httpx
import jmespath
from jmespath.exceptions import JMESPathError, JMESPathTypeError
from pydantic import JsonValue, field_validator, model_validator

from sea_eval.evaluators.adapter import TargetFacts
from sea_eval.evaluators.answers import Answer, Label, Prompt, Status, ranking
from sea_eval.evaluators.faults import Fault, ServiceError
from sea_eval.evaluators.hosted import HostedSettings, reject_inline_credentials
from sea_eval.evaluators.masking import SECRET_REFERENCE
from sea_eval.evaluators.secrets import Secrets
from sea_eval.evaluators.transport import WiredAdapter
from sea_eval.settings import ClassNames
from sea_eval.zoo.classes import resolve_classes

IMAGE_PLACEHOLDER = "{image}"
_SECRET_HINT = 'and refer to it here as "${MY_TOKEN}"'


class HttpSettings(HostedSettings):
    """The keys of a target of kind `http`."""

    labels: str  # a JMESPath expression that selects the labels in the response
    body: Literal["raw", "multipart", "json"] = "raw"
    field: str | None = None  # the form or JSON field for the image; default "image"
    template: dict[str, JsonValue] | None = None  # a complete JSON body that contains "{image}"
    headers: dict[str, str] = {}  # noqa: RUF012
    params: dict[str, str] = {}  # noqa: RUF012
    classes: ClassNames | None = None

    @field_validator("labels")
    @classmethod
    def _validate_jmespath(cls, expression: str) -> str:
        try:
            jmespath.compile(expression)
        except JMESPathError:
            raise ValueError(
                f'must be a JMESPath expression, such as "predictions[*].label"; got {expression!r}'
            ) from None
        return expression

    @field_validator("headers", "params")
    @classmethod
    def _validate_entries(cls, entries: dict[str, str]) -> dict[str, str]:
        for name, value in entries.items():
            if not re.fullmatch(r"[!-9;-~]+", name) or not (
                value.isascii() and value.isprintable()
            ):
                raise ValueError("must be printable ASCII, with no space or colon in a name")
            reject_inline_credentials(value, _SECRET_HINT, name)
        return entries

    @model_validator(mode="after")
    def _validate_body(self) -> Self:
        if self.template is not None:
            reject_inline_credentials(self.template, _SECRET_HINT)
            template_json = json.dumps(self.template)
            if self.body != "json" or self.field or IMAGE_PLACEHOLDER not in template_json:
                raise ValueError(
                    f'`template` must contain "{IMAGE_PLACEHOLDER}", and needs body = "json" '
                    "and no `field`"
                )
        elif self.field and self.body == "raw":
            raise ValueError('`field` needs body = "multipart" or "json", but body is "raw"')
        return self


class HttpClassifier(WiredAdapter[HttpSettings]):
    """A classifier at any HTTP endpoint that accepts an image and returns labels as JSON."""

    settings_type = HttpSettings
    form = "ranking"
    credentials_hint = "the secrets named in `endpoint`, `headers`, `params` and `template`"
    # Once `labels` has matched a response, a later mismatch is a transient error of the service.
    _has_matched_labels = False

    def connect(self, secrets: Secrets) -> TargetFacts:
        credentials = set()

        def resolve_secret(reference: re.Match[str]) -> str:
            credentials.add(value := secrets.require(reference[1]))
            return value

        def expand_secrets(entries: Mapping[str, str]) -> dict[str, str]:
            return {
                name: SECRET_REFERENCE.sub(resolve_secret, value) for name, value in entries.items()
            }

        settings = self.settings
        if settings.body != "multipart":
            content_type = "image/png" if settings.body == "raw" else "application/json"
            self.wire.headers["Content-Type"] = content_type
        self.wire.headers.update(expand_secrets(settings.headers))
        self._url = httpx.URL(settings.endpoint).copy_merge_params(expand_secrets(settings.params))
        self._json_template = SECRET_REFERENCE.sub(
            lambda reference: json.dumps(resolve_secret(reference))[1:-1],
            json.dumps(settings.template or {settings.field or "image": IMAGE_PLACEHOLDER}),
        )
        self.register_credential(" ".join(sorted(credentials)))
        names = settings.classes
        return TargetFacts(resolve_classes(settings.name, len(names), names) if names else None)

    def ask(self, images: Sequence[bytes], prompt: Prompt | None) -> list[Answer]:
        [png] = images
        response = self._post_image(png)
        body = response.json()
        problem = "matches no label or list of labels"
        try:
            selected = jmespath.search(self.settings.labels, body)
        except JMESPathTypeError as error:  # depends on the response, unlike other JMESPath errors
            selected, problem = None, f"passes a value of the wrong type to {error.function_name}()"
        except JMESPathError as error:
            raise ServiceError(Fault.SETUP, f"`labels` cannot be evaluated: {error}") from None
        entries = selected if isinstance(selected, list) else [selected]
        labels = [label for entry in entries if (label := self._parse_label(entry))]
        if labels and len(labels) == len(entries):
            self._has_matched_labels = True
            return [ranking(labels)]
        if isinstance(body, dict) and (body.get("error") or body.get("errors")):
            raise ServiceError(Fault.PASSING, f"the response reports an error: {response.text}")
        detail = f"`labels` {problem} in the response {response.text}"
        if not entries:
            return [Answer(Status.EMPTY, detail=detail)]
        raise ServiceError(Fault.PASSING if self._has_matched_labels else Fault.REJECTED, detail)

    def _post_image(self, png: bytes) -> httpx.Response:
        if self.settings.body == "multipart":
            files = {self.settings.field or "image": ("image.png", png, "image/png")}
            return self.wire.post(self._url, files=files)
        if self.settings.body == "raw":
            return self.wire.post(self._url, content=png)
        content = self._json_template.replace(IMAGE_PLACEHOLDER, base64.b64encode(png).decode())
        return self.wire.post(self._url, content=content)

    def _parse_label(self, entry: Any) -> Label | None:
        name, score = entry, None
        if isinstance(entry, dict):
            name, score = entry.get("label"), entry.get("score")
        classes = self.settings.classes or ()
        if isinstance(name, bool):
            name = json.dumps(name)
        elif isinstance(name, int):
            is_index = 0 <= name < len(classes) and str(name) not in classes
            name = classes[name] if is_index else str(name)
        # A float is not a label: it means that `labels` selected a score.
        if isinstance(name, str) and name.strip() and isinstance(score, int | float | None):
            return Label(name, score=score)
        return None
