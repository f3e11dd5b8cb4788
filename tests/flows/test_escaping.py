import logging
import unicodedata

import pytest
from rich.text import Text

from sea_eval.flows.escaping import RunLogFilter, escape_chat_line


@pytest.mark.parametrize(
    ("text", "syntax"),
    [
        ("<!channel>", "<>"),
        ("<@U123> @everyone @here", "<>@"),
        ("&lt;!channel&gt;", "&"),
        ("[report](https://shop.test)", "[]:"),
        ("WWW.shop", "."),
        ("# *a* _b_ ~c~ ||d||", "#*_~|"),
        ("{{token}}", "{}"),
    ],
)
def test_chat_syntax_is_replaced_by_equivalent_characters(text, syntax):
    escaped = escape_chat_line(text)
    assert not set(syntax) & set(escaped)
    assert unicodedata.normalize("NFKC", escaped) == text


def test_chat_line_has_no_code_span_emoji_code_or_line_break():
    assert escape_chat_line("`a`\n:tada:\ud83d") == "'a' \uff1atada:\ufffd"


def test_ordinary_chat_line_is_unchanged():
    text = "shop: breach. 12% (3/25) exceeds max_rate at 03:00, R&D. /srv/my_runs/report.html"
    assert escape_chat_line(text) == text


def filter_record(flow_name, text, error=None):
    attributes = {"msg": "%s", "args": (text,), "flow_name": flow_name}
    record = logging.makeLogRecord(attributes | {"exc_info": error and (type(error), error, None)})
    assert RunLogFilter("audit").filter(record)
    return logging.Formatter().format(record)


def test_log_record_renders_as_literal_text():
    message = filter_record("audit", "[/b] [link=x]a\nb\x1b", OSError("c\x07\n[red]d"))
    assert Text.from_markup(message).plain == "[/b] [link=x]a b\ufffd\n  OSError: c\ufffd\n  [red]d"


def test_log_record_of_another_flow_is_unchanged():
    assert filter_record("other", "[b]a\nb") == "[b]a\nb"
