import pytest

from sea_eval.text import sanitize_line


@pytest.mark.parametrize("separator", ["\n", "\r\n", "\r", "\t", "\x0b", "\x85", "\u2028"])
def test_line_break_becomes_space(separator):
    assert sanitize_line(f"a{separator}b") == "a b"


@pytest.mark.parametrize("character", "\x00\x07\x1b\x1e\x7f\x9b\u202e\u2066\ud83d\udcff", ids=ascii)
def test_unprintable_character_is_replaced(character):
    assert sanitize_line(f"a{character}b") == "a\ufffdb"


def test_printable_text_is_unchanged():
    text = "Größe  商店 עברית 👩\u200d🔬 <b>"
    assert sanitize_line(text) == text
