"""Sanitizing untrusted text, such as a response or a file name, for display."""

import re

_LINE_BREAKS_AND_TABS = re.compile(r"[\t-\r\x85\u2028\u2029]+")
# Control characters, bidirectional overrides, and lone surrogates, which UTF-8 cannot encode.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def sanitize_line(text: str) -> str:
    """Return `text` as one line of valid Unicode, with U+FFFD for each control character."""
    return _UNPRINTABLE.sub("\ufffd", _LINE_BREAKS_AND_TABS.sub(" ", text))
