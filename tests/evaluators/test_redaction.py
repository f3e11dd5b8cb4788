import json
import logging
from urllib.parse import quote, urlencode

from sea_eval.evaluators.faults import MAX_MESSAGE_CHARACTERS, truncate_message
from sea_eval.evaluators.redaction import redact_secrets, register_secret


def test_redaction_removes_every_encoding_of_secret():
    key = 'planted/"key+=&1'
    register_secret(f"Bearer {key}")
    for text in (key, quote(key), urlencode({"k": key}), json.dumps(key), repr(key.encode())):
        assert "planted" not in redact_secrets(text)
    assert "plan" not in truncate_message("x" * (MAX_MESSAGE_CHARACTERS - 5) + key)


def test_short_secret_is_not_redacted_inside_longer_word():
    register_secret("zebr")
    assert redact_secrets("zebra key=zebr") == "zebra key=[redacted]"


def test_log_arguments_and_chained_exceptions_are_redacted(caplog):
    register_secret("planted-in-a-log")
    error = RuntimeError("outer")
    error.__cause__ = ValueError("planted-in-a-log")
    logging.getLogger("urllib3").error("GET %s", "/?k=planted-in-a-log", exc_info=error)
    assert caplog.text.count("[redacted]") == 2
    assert "planted" not in caplog.text
