import subprocess
import sys

import pytest

from sea_eval import InputError, rescore
from tests.helpers.stored_runs import change_labels, create_stored_run, generate_labels


@pytest.fixture
def run_directory(tmp_path):
    with create_stored_run(
        tmp_path, {"clean": generate_labels(20), "sea": change_labels(generate_labels(20), 10)}
    ):
        return tmp_path


def test_rescore_with_overrides_writes_to_subdirectory(run_directory):
    report = rescore(run_directory, max_rate=0.1)
    assert (report.verdict, report.folder) == ("breach", str(run_directory / "rescored"))
    assert report.notes == ["Rescored with max_rate = 0.1, overriding the audit file."]
    assert not (run_directory / "report.json").exists()


def test_rescore_rejects_unknown_metric_before_writing(run_directory):
    with pytest.raises(InputError, match="metric"):
        rescore(run_directory, metric="accuracy")
    assert not (run_directory / "rescored").exists()


def test_rescore_does_not_import_torch(run_directory):
    script = "import sys, sea_eval; sea_eval.rescore(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, run_directory], text=True)
    assert "torch" not in modules.split()
