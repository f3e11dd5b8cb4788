"""Runs and studies written by the first release open, rescore and resume in this one."""

import shutil
from collections import Counter

import pytest

from sea_eval import rescore, run_audit
from tests.contracts.support import (
    query_database,
    read_csv,
    read_json,
    replace_in_text_files,
    run_command,
)

IMAGE_COUNT = 6
TARGETS = ["local", "hosted", "chat"]
SERIES_RUN = "series/shop/2*"
STUDY_AUDIT = "study/audits/*"
# The keys of report.json that hold prose or a path.
_UNSTABLE_KEYS = {"summary", "notes", "reasons", "unanswered", "folder"}


def find_run(project, pattern):
    [run_directory] = project.glob(pattern)
    return run_directory


def assert_contains(actual, expected, path="report"):
    """Assert that `actual` has every key and figure of `expected`; it may have further keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{path}.{key} is missing"
            if key not in _UNSTABLE_KEYS:
                assert_contains(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, f"{path}[{index}]")
    else:
        assert actual == pytest.approx(expected), path


def read_csv_values(path):
    def parse_cell(text):
        try:
            return float(text)
        except ValueError:
            return text

    return [{column: parse_cell(text) for column, text in row.items()} for row in read_csv(path)]


@pytest.mark.parametrize(
    ("fixture_name", "pattern"),
    [("series", SERIES_RUN), ("stopped", "stopped"), ("study", STUDY_AUDIT)],
)
def test_rescore_reproduces_stored_reports(copy_project, emulator, fixture_name, pattern):
    run_directory = find_run(copy_project(fixture_name), pattern)
    readers = {
        "report.json": read_json,
        "results.csv": read_csv_values,
        "answers.csv": read_csv_values,
    }
    expected = {name: read(run_directory / name) for name, read in readers.items()}
    if fixture_name == "stopped":  # its attack is targeted, and later releases judge it by "hit"
        del expected["report.json"]["results"][0]["metric"]
    for name in readers:
        (run_directory / name).unlink()

    report = rescore(run_directory)

    for name, read in readers.items():
        assert_contains(read(run_directory / name), expected[name], name)
    columns = ("target", "arm", "changed", "scored")
    assert [tuple(getattr(row, column) for column in columns) for row in report.results] == [
        tuple(row[column] for column in columns) for row in expected["report.json"]["results"]
    ]
    assert emulator.image_hashes == []


def test_rescore_pairs_stored_run_with_its_baseline_and_shows_its_images(copy_project):
    run_directory = find_run(copy_project("series"), SERIES_RUN)
    report = rescore(run_directory)
    assert [change.paired.pairs for change in report.changes] == [IMAGE_COUNT] * len(TARGETS)
    page = (run_directory / "report.html").read_text(encoding="utf-8")
    assert page.count("<img") == 3 * IMAGE_COUNT  # clean, adversarial and their difference


def test_history_lists_every_target_of_stored_series(copy_project):
    exit_code, output = run_command("history", copy_project("series") / "series")
    assert exit_code == 0, output
    assert sorted(TARGETS, key=output.index) == sorted(TARGETS)


def test_compare_passes_stored_run_against_itself(copy_project):
    run_directory = find_run(copy_project("series"), SERIES_RUN)
    exit_code, output = run_command("compare", run_directory, run_directory)
    assert exit_code == 0, output


def test_accept_makes_stored_run_the_baseline(copy_project):
    run_directory = find_run(copy_project("series"), SERIES_RUN)
    exit_code, output = run_command("accept", run_directory)
    assert exit_code == 0, output
    index = read_json(run_directory.parent / "baselines" / "index.json")
    assert index == dict.fromkeys(TARGETS, run_directory.name)


@pytest.mark.parametrize("keep_stored_run", [True, False])
def test_new_run_pairs_with_stored_baseline_on_all_images(copy_project, keep_stored_run):
    project = copy_project("series")
    baselines = read_json(project / "series/shop/baselines/index.json")
    if not keep_stored_run:
        shutil.rmtree(find_run(project, SERIES_RUN))

    report = run_audit(project / "series.toml")

    assert [(row.target, row.against, row.obstacle) for row in report.changes] == [
        (target, baselines[target], "") for target in TARGETS
    ]
    assert [change.paired.pairs for change in report.changes] == [IMAGE_COUNT] * len(TARGETS)
    assert report.attacks[0].reused == (IMAGE_COUNT if keep_stored_run else 0)
    assert report.verdict == "measured"


def test_stopped_run_resumes_without_repeating_stored_queries(copy_project, emulator):
    project = copy_project("stopped")
    run_directory = project / "stopped"
    stored_responses = set(query_database(run_directory, "SELECT * FROM answers"))
    stored_queries = query_database(run_directory, "SELECT image, arm FROM answers")
    stored_images = set(query_database(run_directory, "SELECT image, arm, sha256 FROM pictures"))
    replace_in_text_files(project, "max_queries = 12", "max_queries = 24")

    report = run_audit(project / "stopped.toml", run_directory)

    images = query_database(run_directory, "SELECT image, arm, sha256 FROM pictures")
    queries = {(image, arm): sha256 for image, arm, sha256 in images}
    queries |= {(image, "repeat"): queries[image, "clean"] for image in range(IMAGE_COUNT)}
    missing_hashes = [sha256 for query, sha256 in queries.items() if query not in stored_queries]
    assert len(stored_responses) == len(missing_hashes) == 12
    assert Counter(emulator.image_hashes) == Counter(missing_hashes)
    assert stored_responses < set(query_database(run_directory, "SELECT * FROM answers"))
    assert stored_images < set(images)
    assert [row.scored for row in report.results] == [IMAGE_COUNT] * 3
    [target] = report.targets
    assert (target.verdict, target.sent, target.resumable) == ("measured", 24, False)
    ledger_sql = "SELECT DISTINCT target FROM months"
    assert query_database(project / "series/stopped", ledger_sql, "ledger.sqlite") == [("hosted",)]


@pytest.mark.parametrize("name", ["success", "diversity"])
def test_stored_study_rebuilds_its_table_without_new_work(copy_project, name):
    project = copy_project("study")
    study_directory = project / "study"
    table_path = study_directory / f"{name}-paper" / "table.csv"
    expected_table = read_csv_values(table_path)
    table_path.unlink()

    def read_modification_times():
        patterns = ("audits/*/answers.sqlite", "audits/*/images/*/*", "diversity/*")
        paths = (path for pattern in patterns for path in study_directory.glob(pattern))
        return {path: path.stat().st_mtime_ns for path in paths}

    expected_times = read_modification_times()
    exit_code, output = run_command("study", project / f"{name}.toml", "--out", study_directory)

    assert exit_code == 0, output
    assert_contains(read_csv_values(table_path), expected_table, "table.csv")
    assert read_modification_times() == expected_times


def test_stored_study_resumes_with_only_the_missing_seed(copy_project):
    project = copy_project("study")
    stored_audit = find_run(project, STUDY_AUDIT)

    exit_code, output = run_command(
        "study", project / "success.toml", "--out", project / "study", "--seeds", 2
    )

    assert exit_code == 0, output
    [new_audit] = set(project.glob(STUDY_AUDIT)) - {stored_audit}
    attacks = read_json(new_audit / "report.json")["attacks"]
    assert [attack["name"] for attack in attacks] == ["2-Ens-seed1", "4-SEA-seed1"]
