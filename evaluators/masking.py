"""The allow-list of the target settings that may be stored. All other values are masked.

A credential cannot be recognised by its name or its form, so every literal value that is not listed
here is treated as one. Masked values are part of cache keys: do not change `_PUBLIC_WORDS`.
"""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any
from urllib.parse import unquote

from sea_eval import plugins
from sea_eval.evaluators.adapter import TargetSettings
from sea_eval.evaluators.redaction import REDACTED

SECRET_REFERENCE = re.compile(r"\$\{(\w+)\}")  # ${NAME} in a setting
URL_ORIGIN = re.compile(r"(?:https?://)?[^/?#]*", re.IGNORECASE)  # the scheme, host and port

_PUBLIC_KEYS = {
    *TargetSettings.model_fields,
    *("requests_per_second", "concurrency", "timeout", "backoff", "price_per_1000"),
    *("max_queries", "max_queries_per_month", "labels", "body", "field", "classes"),
    *("max_labels", "model", "prompts", "max_tokens", "key", "source"),
}
_PUBLIC_WORDS = re.compile(
    r"v\d{1,2}|api|paas|compatible-mode|chat|completions|classify|predict|models|invocations"
    r"|bearer|basic|token|key|application|json|\{image\}|\$\{\w+\}|\[redacted(-[0-9a-f]{8})?\]",
    re.IGNORECASE,
)
_WORD = re.compile(r"[^\s/?&=#;,:]+")
_MAX_PUBLIC_NUMBER = 1000  # a larger number can be a PIN or an account ID


def mask_settings(section: Mapping[str, Any]) -> dict[str, Any]:
    """Return a dumped `[[targets]]` section with `REDACTED` for each value that may be secret."""
    return _replace_private_values(section, lambda _: REDACTED)


def mask_identity(section: Mapping[str, Any]) -> dict[str, Any]:
    """Like `mask_settings`, but with a hash of each value, so that a change can be detected."""
    return _replace_private_values(section, hash_private_value)


def list_private_values(section: Mapping[str, Any]) -> set[str]:
    """Return the values that `mask_settings` replaces, and the words in them."""
    values: set[str] = set()
    _replace_private_values(section, values.add)
    words = {word for value in values for word in _list_private_words(value)}
    return values | words | set(map(unquote, words))


@cache
def hash_private_value(value: str) -> str:
    """Return a placeholder with a hash that is slow to compute and too short to identify a key."""
    digest = hashlib.scrypt(json.dumps(value).encode(), salt=b"sea-eval", n=2**14, r=8, p=1)
    return f"[redacted-{digest[:4].hex()}]"


def _replace_private_values(
    section: Mapping[str, Any], replace_value: Callable[[str], str | None]
) -> dict[str, Any]:
    """Apply `replace_value` to each value outside the allow-list, which includes placeholders."""

    def mask_value(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: mask_value(item) for key, item in value.items()}
        if isinstance(value, list):
            return [mask_value(item) for item in value]
        if isinstance(value, str):
            return replace_value(value) if _list_private_words(value) else value
        return replace_value(str(value)) if abs(value or 0) > _MAX_PUBLIC_NUMBER else value

    def mask_entry(key: str, value: Any) -> Any:
        if key == "endpoint" and isinstance(value, str) and (origin := URL_ORIGIN.match(value)):
            path = value[origin.end() :]
            return f"{origin[0]}/{replace_value(path)}" if _list_private_words(path) else value
        return value if key in _PUBLIC_KEYS else mask_value(value)

    if "endpoint" not in section and not section.get("kind", "").startswith(plugins.PREFIX):
        return dict(section)  # no key of a built-in local kind can hold a credential
    return {key: mask_entry(key, value) for key, value in section.items()}


def _list_private_words(text: str) -> list[str]:
    return [word for word in _WORD.findall(text) if not _PUBLIC_WORDS.fullmatch(word)]
