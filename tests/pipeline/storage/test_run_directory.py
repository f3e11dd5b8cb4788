import pytest

from sea_eval import InputError, craft_audit, rescore, run_audit
from sea_eval.pipeline.storage.run_directory import lock_directory
from tests.helpers.audits import write_audit


@pytest.mark.parametrize("file_name", ["report.html", "manifest.json"])
def test_unrelated_files_are_not_overwritten(tmp_path, file_name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / file_name).write_text('{"user": 1}', encoding="utf-8")
    with pytest.raises(InputError, match=r"other files|not written by sea-eval"):
        run_audit(write_audit(tmp_path), tmp_path / "out")
    assert [path.read_bytes() for path in (tmp_path / "out").iterdir()] == [b'{"user": 1}']


def test_locked_directory_rejects_second_command(tmp_path):
    directory = craft_audit(write_audit(tmp_path), tmp_path / "out")
    with lock_directory(directory), pytest.raises(InputError, match="another sea-eval command"):
        run_audit(tmp_path / "audit.toml", directory)


def test_newer_run_format_is_rejected(tmp_path):
    (tmp_path / "manifest.json").write_text('{"format": 2}', encoding="utf-8")
    with pytest.raises(InputError, match="run format 2"):
        rescore(tmp_path)
