"""Redaction of API keys and tokens from logs, error messages and stored responses."""

import html
import json
import logging
import re
import threading
import traceback
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any
from urllib.parse import quote, quote_plus

REDACTED = "[redacted]"

_lock = threading.Lock()
_encodings: set[str] = set()
_pattern: re.Pattern[str] | None = None
_scoped_pattern: ContextVar[re.Pattern[str] | None] = ContextVar("scoped_pattern", default=None)


def register_secret(secret: str) -> None:
    """Register `secret`, so that `redact_secrets` and all logging remove every encoding of it."""
    global _pattern
    # A secret may be stored with its scheme, as in "Bearer abc", and be echoed without it.
    encodings = _collect_encodings({secret, secret.rpartition(" ")[2]})
    with _lock:
        if encodings <= _encodings:
            return
        _install_log_redaction()
        _encodings.update(encodings)
        _pattern = _compile_pattern(_encodings)


@contextmanager
def redact_values(values: Collection[str]) -> Iterator[None]:
    """Treat `values` as secrets on this thread until the block exits.

    Unlike `register_secret`, this suits values that may also be ordinary words, such as labels.
    """
    with _lock:
        _install_log_redaction()
    token = _scoped_pattern.set(_compile_pattern(_collect_encodings(values)))
    try:
        yield
    finally:
        _scoped_pattern.reset(token)


def redact_secrets(text: str) -> str:
    """Return `text` with every registered secret replaced by `REDACTED`."""
    for pattern in filter(None, (_pattern, _scoped_pattern.get())):
        text = pattern.sub(REDACTED, text)
    return text


def _collect_encodings(secrets: Iterable[str]) -> set[str]:
    # A secret of under 4 characters protects nothing, and redacting it would corrupt responses.
    return {text for secret in secrets if len(secret) >= 4 for text in _list_encodings(secret)}


def _compile_pattern(encodings: Collection[str]) -> re.Pattern[str] | None:
    longest_first = sorted(encodings, key=len, reverse=True)
    return re.compile("|".join(map(_build_pattern, longest_first))) if encodings else None


def _list_encodings(secret: str) -> set[str]:
    """Return `secret` as it appears in plain text, URLs, JSON, Python literals and HTML."""
    in_json = json.dumps(secret)[1:-1]
    in_urls = {quote(secret), quote(secret, safe=""), quote_plus(secret)}
    lower_hex = {re.sub("%..", lambda escape: escape[0].lower(), encoding) for encoding in in_urls}
    escaped = {in_json, in_json.replace("/", r"\/"), repr(secret)[1:-1], html.escape(secret)}
    return {secret, *in_urls, *lower_hex, *escaped}


def _build_pattern(encoding: str) -> str:
    # A short placeholder such as "none" must not match inside a longer word.
    escaped = re.escape(encoding)
    return escaped if len(encoding) >= 8 else rf"(?<![A-Za-z]){escaped}(?![A-Za-z])"


@cache  # installs it once
def _install_log_redaction() -> None:
    # A record factory, because a filter would miss handlers that are added later.
    create_record = logging.getLogRecordFactory()

    def create_redacted_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = create_record(*args, **kwargs)
        try:
            message = record.getMessage()
        except (TypeError, ValueError, KeyError):  # the format string does not match its arguments
            message = f"{record.msg} {record.args}"
        if (redacted := redact_secrets(message)) != message:
            record.msg, record.args = redacted, ()
        if record.exc_info and record.exc_info[1]:
            trace = "".join(traceback.format_exception(record.exc_info[1]))
            if (redacted := redact_secrets(trace)) != trace:
                record.exc_info, record.exc_text = None, redacted
        return record

    logging.setLogRecordFactory(create_redacted_record)
