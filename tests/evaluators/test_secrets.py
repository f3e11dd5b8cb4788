import tomllib
from importlib.resources import files

import pytest

from sea_eval.errors import InputError
from sea_eval.evaluators.secrets import SECRETS_TEMPLATE, load_secrets


def load_secrets_from_bytes(directory, content):
    (directory / "secrets.toml").write_bytes(content)
    return load_secrets(directory)


def test_init_writes_packaged_template_with_blank_secrets(run_cli, tmp_path):
    run_cli("init")
    packaged = files("sea_eval.evaluators").joinpath("secrets.example.toml").read_text("utf-8")
    assert (tmp_path / "secrets.toml").read_text("utf-8") == packaged == SECRETS_TEMPLATE
    assert set(tomllib.loads(packaged).values()) == {""}


def test_environment_takes_precedence_unless_blank(tmp_path, monkeypatch):
    monkeypatch.setenv("SEA_A", " environment-key\n")
    monkeypatch.setenv("SEA_B", " ")
    content = b'\xef\xbb\xbfSEA_A = "file-key-a"\nSEA_B = " file-key-b "'
    secrets = load_secrets_from_bytes(tmp_path, content)
    assert (secrets.get("SEA_A"), secrets.get("SEA_B")) == ("environment-key", "file-key-b")
    assert "file-key" not in repr(secrets)


def test_require_rejects_unset_or_blank_secret(tmp_path, monkeypatch):
    monkeypatch.delenv("ZHIPUAI_API_KEY", raising=False)
    for secrets in (
        load_secrets(tmp_path),
        load_secrets_from_bytes(tmp_path, SECRETS_TEMPLATE.encode()),
    ):
        with pytest.raises(InputError, match=r"ZHIPUAI_API_KEY is missing.*secrets\.toml"):
            secrets.require("ZHIPUAI_API_KEY")


def test_get_path_is_relative_to_secrets_file(tmp_path):
    secrets = load_secrets_from_bytes(tmp_path, b'SEA_FILE = "a.json"')
    assert secrets.get_path("SEA_FILE") == tmp_path / "a.json"


@pytest.mark.parametrize(
    "content",
    [
        b"SEA_A = planted",
        b"[planted]\n[planted]",
        b'[google]\nSEA_A = "planted"',
        b'SEA_A = "planted\xff"',
        b'SEA_A = "planted\\nkey"',
    ],
)
def test_error_for_malformed_file_omits_content(tmp_path, content):
    with pytest.raises(InputError) as raised:
        load_secrets_from_bytes(tmp_path, content).get("SEA_A")
    assert "planted" not in str(raised.value).replace(str(tmp_path), "")
    assert raised.value.__context__ is None
