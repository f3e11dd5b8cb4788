"""The frozen file names, JSON keys, CSV headers and SQL schema of a newly written run."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from sea_eval import Answer, rescore, run_audit
from tests.contracts.support import (
    FORMAT_1,
    copy_fixtures,
    query_database,
    read_csv,
    read_json,
    start_emulator,
)

REPORT_FILES = {"report.html", "report.json", "results.csv", "answers.csv", "summary.md"}
RATE_KEYS = "count total rate interval"
PAIRED_KEYS = "pairs only_first only_second difference interval p_value"
REPORT_KEYS = {
    "": "format name created folder verdict summary notes rules images attacks targets results"
    " comparisons changes",
    "rules": "semantic_model label_threshold description_threshold",
    "images": "audited found unreadable missing unlisted",
    "attacks": "name images reused unchanged seconds total_seconds peak_memory_mb epsilon"
    " measured_epsilon",
    "targets": "name kind host max_rate verdict reasons sound resumable sent cost clean unanswered",
    "targets clean": "prompt answered commonest commonest_count commonest_truth_count constant"
    " stuck classes outside accuracy",
    "targets clean accuracy": RATE_KEYS,
    "results": "target prompt arm role white_box images scored changed refused empty abstained"
    " failed unasked unreadable rate interval metric open rates",
    "results rates label-change": RATE_KEYS,
    "comparisons": "target prompt first second metric paired",
    "comparisons paired": PAIRED_KEYS,
    "changes": "target prompt arm metric against obstacle before now paired p_rise rose"
    " clean_changed",
    "changes paired": PAIRED_KEYS,
}
RESPONSE_COLUMNS = "target image prompt arm status labels text detail time"
TABLE_COLUMNS = {
    "images": "id name file sha256 label problem",
    "pictures": "image arm origin sha256 distance goal seconds peak_memory_mb reused",
    "answers": RESPONSE_COLUMNS,
    "superseded": RESPONSE_COLUMNS,
    "spending": "target sent",
}
[STORED_RUN] = FORMAT_1.glob("series/series/shop/2*")


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """The report of the second run of a new series."""
    with start_emulator() as emulator:
        project = copy_fixtures(tmp_path_factory.mktemp("project"), emulator.host, "project")
        run_audit(project / "series.toml")
        return run_audit(project / "series.toml")


@pytest.fixture
def run_directory(report):
    return Path(report.folder)


def collect_key_paths(value, path=()):
    """Return the path of every key in a JSON value, without list indices."""
    if isinstance(value, list):
        return {key_path for item in value for key_path in collect_key_paths(item, path)}
    if isinstance(value, dict):
        nested = (collect_key_paths(item, (*path, key)) for key, item in value.items())
        return {path}.union(*nested)
    return {path}


def test_run_keeps_its_file_names(run_directory):
    expected = REPORT_FILES | {"manifest.json", "answers.sqlite", "baselines", "trend.json"}
    assert expected <= {path.name for path in run_directory.iterdir()}
    for arm in ("clean", "noise", "sea"):
        assert (run_directory / "images" / arm / "image0.png").is_file()


def test_rescore_with_overrides_writes_to_rescored(run_directory):
    rescore(run_directory, max_rate=0.5)
    assert {path.name for path in (run_directory / "rescored").iterdir()} >= REPORT_FILES


@pytest.mark.parametrize(("path", "keys"), REPORT_KEYS.items())
def test_report_keeps_its_json_keys_and_attributes(report, run_directory, path, keys):
    section, value = read_json(run_directory / "report.json"), report
    for key in path.split():
        section = section[key]
        value = value[key] if isinstance(value, dict) else getattr(value, key)
        if isinstance(section, list):
            section, value = section[0], value[0]
    assert set(keys.split()) <= set(section)
    assert all(hasattr(value, key) for key in keys.split())


@pytest.mark.parametrize("file_name", ["manifest.json", "trend.json", "../baselines/index.json"])
def test_json_file_keeps_the_keys_of_format_1(run_directory, file_name):
    expected = collect_key_paths(read_json(STORED_RUN / file_name))
    assert len(expected) > 1
    assert expected - collect_key_paths(read_json(run_directory / file_name)) == set()


@pytest.mark.parametrize("file_name", ["results.csv", "answers.csv"])
def test_csv_file_keeps_the_header_of_format_1(run_directory, file_name):
    expected = list(read_csv(STORED_RUN / file_name)[0])
    assert list(read_csv(run_directory / file_name)[0])[: len(expected)] == expected


@pytest.mark.parametrize(("table", "columns"), TABLE_COLUMNS.items())
def test_database_table_keeps_its_columns(run_directory, table, columns):
    rows = query_database(run_directory, f"SELECT name FROM pragma_table_info('{table}')")
    assert [name for (name,) in rows] == columns.split()


def test_ledger_keeps_its_schema(run_directory):
    with closing(sqlite3.connect(run_directory.parent / "ledger.sqlite")) as ledger:
        cursor = ledger.execute("SELECT * FROM months")
        assert [column[0] for column in cursor.description] == ["target", "month", "sent"]


def test_response_status_keeps_its_values():
    expected = {"ok", "refused", "empty", "abstained", "failed", "unreached"}
    assert expected <= {status.value for status in type(Answer().status)}
