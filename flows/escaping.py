"""Escaping of responses and file names for chat services and for Prefect's logs."""

import logging
import re
import traceback

from prefect.exceptions import CancelledRun, FailedRun
from rich.markup import escape

from sea_eval.text import sanitize_line

_CHAT_SYNTAX = re.compile(
    r"[<>@#\[\]*~|{}]"  # mentions, links, formatting, and the placeholders of a notification block
    r"|&(?=#?\w+;)"  # character references
    r"|(?<![^\W_])_|_(?![^\W_])"  # emphasis; an underscore inside a word has no effect
    r"|:(?=//|[\w+-]+:)|(?<=www)\.",  # autolinks and emoji codes
    re.IGNORECASE,
)
_FULLWIDTH_OFFSET = 0xFEE0  # from an ASCII character to its fullwidth form


def escape_chat_line(text: str) -> str:
    """Return `text` as one line without mentions, links or formatting.

    The receiving service is unknown, and Slack, Discord, Mattermost and Teams have no common escape
    sequence. Each syntax character is therefore replaced by its fullwidth form.
    """
    line = sanitize_line(text).replace("`", "'")
    return _CHAT_SYNTAX.sub(lambda match: chr(ord(match[0]) + _FULLWIDTH_OFFSET), line)


class RunLogFilter(logging.Filter):
    """Escapes the log records of a flow and its tasks, including those that Prefect creates.

    If the server streams logs, `prefect deployment run --watch` prints each record as Rich markup.

    Args:
        flow_name: The flow whose records are escaped.
    """

    def __init__(self, flow_name: str) -> None:
        super().__init__()
        self._flow_name = flow_name

    def filter(self, record: logging.LogRecord) -> bool:
        error = record.exc_info[1] if record.exc_info else None
        message = str(record.msg)
        # Under a worker, the engine logs a traceback for a returned state such as `Breach`.
        if isinstance(error, FailedRun | CancelledRun) and message.startswith("Engine execution"):
            return False
        if getattr(record, "flow_name", None) == self._flow_name:
            trace = "".join(traceback.format_exception(error)) if error else record.exc_text or ""
            lines = map(sanitize_line, [record.getMessage(), *trace.splitlines()])
            # Indented, so that a line of an exception's message cannot imitate a record.
            record.msg, record.args = escape("\n  ".join(lines)), ()
            record.exc_info = record.exc_text = None
        return True
