import hashlib
from pathlib import Path

import pytest

from sea_eval import files
from sea_eval.errors import InputError
from sea_eval.files import expand_user_path, hash_file, read_text

LONG_ASCII_PREFIX = "".join(f"image{index}.png,cat\n" for index in range(20_000))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("A±\nB±\n", "utf-8"),
        ("狗\n猫\n", "utf-8"),
        ("狗\n猫\n", "gbk"),
        ("Müller\nGrün\n", "cp1252"),
        ("café\r\nthé\r\n", "cp1252"),
        ("A±\nB±\n", "utf-8-sig"),
        ("狗\r\n猫\r\n", "utf-16"),
        ("cat\ndog\n", "ascii"),
        ("", "ascii"),
    ],
)
def test_read_text_decodes_short_file(tmp_path, text, encoding):
    (path := tmp_path / "classes.txt").write_bytes(text.encode(encoding))
    assert read_text(path) == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_read_text_decodes_non_ascii_character_at_end_of_large_file(tmp_path, encoding):
    text = LONG_ASCII_PREFIX + "last.png,Grün\n"
    (path := tmp_path / "labels.csv").write_bytes(text.encode(encoding))
    assert read_text(path) == text


@pytest.mark.parametrize(
    "content",
    [bytes(range(256)) * 4, "cat\ndog\n".encode("utf-16-le"), "cat\ndog\n".encode("utf-32")],
    ids=["binary", "utf-16 without byte-order mark", "utf-32"],
)
def test_read_text_rejects_unsupported_encoding(tmp_path, content):
    (path := tmp_path / "classes.txt").write_bytes(content)
    with pytest.raises(InputError, match=r"classes\.txt is not text.*save it as UTF-8"):
        read_text(path)


def test_read_text_rejects_oversized_file(tmp_path):
    with (path := tmp_path / "labels.csv").open("wb") as file:
        file.truncate(files.MAX_TEXT_FILE_BYTES + 1)
    with pytest.raises(InputError, match="larger than the limit of 100 MB"):
        read_text(path)


def test_read_text_names_missing_file(tmp_path):
    with pytest.raises(InputError, match=r"cannot read .*missing\.txt"):
        read_text(tmp_path / "missing.txt")


def test_file_hash_is_sha256_or_empty_if_unreadable(tmp_path):
    (path := tmp_path / "file").write_bytes(b"content")
    assert hash_file(path) == hashlib.sha256(b"content").hexdigest()
    assert hash_file(tmp_path / "missing") == ""


def test_user_path_expands_only_an_existing_home_directory():
    assert expand_user_path("~/photos") == Path.home() / "photos"
    assert expand_user_path("~photos") == Path("~photos")
