import pytest

from sea_eval import InputError
from sea_eval.pipeline.commands.history import compare_run_directories, load_history
from tests.helpers.stored_runs import change_labels, create_stored_run, generate_labels


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (generate_labels(2) + [None] * 28, {"clean": generate_labels(30), "sea": ["other"] * 30}),
        (generate_labels(30), {"clean": ["constant"] * 30, "sea": ["constant"] * 30}),
    ],
    ids=["old run stopped", "new run faulty"],
)
def test_compare_is_inconclusive_for_unsound_run(tmp_path, old, new):
    with (
        create_stored_run(tmp_path / "old", {"clean": old, "sea": old}),
        create_stored_run(tmp_path / "new", new),
    ):
        pass
    assert compare_run_directories(tmp_path / "old", tmp_path / "new")[0].exit_status == 4


@pytest.mark.parametrize(("changed_count", "expected_exit_code"), [(27, 3), (26, 0), (5, 0)])
def test_compare_reports_only_significant_increase(tmp_path, changed_count, expected_exit_code):
    clean = generate_labels(100)
    for name, count in (("old", 20), ("new", changed_count)):
        with create_stored_run(
            tmp_path / name, {"clean": clean, "sea": change_labels(clean, count)}
        ):
            pass
    assert (
        compare_run_directories(tmp_path / "old", tmp_path / "new")[0].exit_status
        == expected_exit_code
    )


def test_history_rejects_directory_without_reports(tmp_path):
    with pytest.raises(InputError, match="contains no run with a report"):
        load_history(tmp_path)
