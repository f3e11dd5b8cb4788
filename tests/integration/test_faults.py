"""Real processes that are killed, are interrupted, or run out of disk space."""

import random
import resource
import signal

import pytest

from sea_eval import run_audit
from sea_eval.pipeline.reporting.trend import read_report
from tests.helpers.audits import (
    build_attack_section,
    build_local_target,
    read_image_files,
    run_command,
    start_command,
    write_audit,
)
from tests.helpers.polling import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def audit(tmp_path):
    return write_audit(
        tmp_path, images=400, margin=14, attacks=[build_attack_section(epsilon=7, batch_size=1)]
    )


def assert_equals_uninterrupted_run(audit, directory):
    expected = run_audit(audit, directory.with_name("uninterrupted"))
    assert read_report(directory).results == expected.results
    assert read_image_files(directory) == read_image_files(expected.folder)


def test_run_resumes_after_repeated_sigkill(tmp_path, audit):
    directory, kill_count = tmp_path / "out", 0
    manifest = directory / "manifest.json"
    # Kill at file counts rather than at times, to cover the whole run on a machine of any speed.
    for file_count in [*sorted(random.Random(0).sample(range(3 * 400), 19)), 3 * 400]:
        if (directory / "report.json").exists():
            break
        mtime_ns = manifest.stat().st_mtime_ns if manifest.exists() else 0
        process = start_command("run", audit, "--out", directory, cwd=tmp_path)
        wait_until(lambda: manifest.exists() and manifest.stat().st_mtime_ns > mtime_ns)  # noqa: B023
        wait_until(lambda: len(list(directory.glob("images/*/*"))) >= file_count)  # noqa: B023
        process.kill()
        assert "Error" not in process.communicate()[0]
        kill_count += 1
    status, output = run_command("run", audit, "--out", directory, cwd=tmp_path)
    assert status == 0 or "finished run" in output, output
    assert kill_count >= 5
    assert_equals_uninterrupted_run(audit, directory)


def test_sigint_keeps_crafted_images_and_prints_resume_command(tmp_path):
    audit = write_audit(tmp_path, images=64, attacks=[build_attack_section(steps=200)])
    process = start_command("run", "audit.toml", cwd=tmp_path)
    wait_until(lambda: len(list(tmp_path.glob("runs/shop/*/images/noise/*"))) > 16)
    process.send_signal(signal.SIGINT)
    output = process.communicate(timeout=120)[0]
    [directory] = tmp_path.glob("runs/shop/2*")
    mtimes = {path: path.stat().st_mtime_ns for path in directory.glob("images/sea/*")}
    assert (process.returncode, "Traceback" in output, 16 <= len(mtimes) < 64) == (130, False, True)
    program, *arguments = output.splitlines()[-1].split()
    assert run_command(*arguments, program=program, cwd=tmp_path)[0] == 0
    assert all(path.stat().st_mtime_ns == mtime_ns for path, mtime_ns in mtimes.items())
    assert_equals_uninterrupted_run(audit, directory)


def test_full_disk_prints_one_message_and_run_resumes(tmp_path, audit):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (600_000, 600_000))

    status, output = run_command(
        "run", audit, "--out", "out", cwd=tmp_path, preexec_fn=limit_file_size
    )
    assert (status, "Traceback" in output, "To resume" in output) == (1, False, True), output
    assert not (tmp_path / "out/report.json").exists()
    run_audit(audit, tmp_path / "out")
    assert_equals_uninterrupted_run(audit, tmp_path / "out")


def test_reports_are_utf_8_under_windows_code_page(tmp_path):
    audit = write_audit(tmp_path, targets=[build_local_target(name="商店")])
    environment = {
        "PYTHONIOENCODING": "cp1252",
        "PYTHONUTF8": "0",
        "PYTHONCOERCECLOCALE": "0",
        "LC_ALL": "C",
    }
    status, output = run_command("run", audit, "--out", "out", cwd=tmp_path, env=environment)
    assert status == 0, output
    for file_name in ("report.html", "report.json", "results.csv", "answers.csv", "summary.md"):
        assert "商店" in (tmp_path / "out" / file_name).read_text(encoding="utf-8")
