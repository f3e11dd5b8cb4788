import pytest

from sea_eval import InputError
from sea_eval.pipeline.commands.init import write_starter_files


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", b"secrets.toml\nruns/\n"),
        (b"runs/", b"runs/\nsecrets.toml\n"),
        (b"runs/\nsecrets.toml", b"runs/\nsecrets.toml"),
    ],
)
def test_init_appends_only_missing_gitignore_patterns(tmp_path, content, expected):
    (tmp_path / ".gitignore").write_bytes(content)
    write_starter_files(tmp_path)
    assert (tmp_path / ".gitignore").read_bytes() == expected


def test_init_overwrites_no_file(tmp_path):
    (tmp_path / "secrets.toml").write_bytes(b"# existing")
    write_starter_files(tmp_path)
    assert (tmp_path / "secrets.toml").read_bytes() == b"# existing"
    with pytest.raises(InputError, match=r"audit\.toml already exists"):
        write_starter_files(tmp_path)
