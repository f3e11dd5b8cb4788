import re
from itertools import chain, repeat
from pathlib import Path

import pytest

from sea_eval import InputError, run_audit
from sea_eval.pipeline.querying import budget
from tests.helpers.audits import write_audit
from tests.helpers.emulators.services import GoogleEmulator, HttpEmulator


def test_query_limit_includes_earlier_attempts_and_resume_repeats_nothing(tmp_path, start_emulator):
    service = start_emulator(HttpEmulator())
    for limit, sent_count, verdict in [
        (20, 20, "inconclusive"),
        (20, 20, "inconclusive"),
        (48, 48, "measured"),
    ]:
        audit = write_audit(tmp_path, targets=[service.build_target_config(max_queries=limit)])
        assert (run_audit(audit, tmp_path / "out").verdict, service.received_image_count) == (
            verdict,
            sent_count,
        )
    run_audit(audit, tmp_path / "new")
    assert service.received_image_count == 96


@pytest.mark.usefixtures("frozen_clock")
def test_monthly_limit_applies_across_runs(tmp_path, start_emulator):
    service = start_emulator(HttpEmulator())
    audit = write_audit(tmp_path, targets=[service.build_target_config(max_queries_per_month=60)])
    first, second = (run_audit(audit, tmp_path / name) for name in "ab")
    assert (first.verdict, second.verdict, service.received_image_count) == (
        "measured",
        "inconclusive",
        60,
    )
    assert "max_queries_per_month" in second.targets[0].reasons[0]


@pytest.mark.parametrize("reads_before_rollover", [10, 11])
def test_monthly_limit_resets_in_new_month(
    tmp_path, start_emulator, monkeypatch, reads_before_rollover
):
    months = chain(["202601"] * reads_before_rollover, repeat("202602"))
    monkeypatch.setattr(budget, "_get_current_month", lambda: next(months))
    target = start_emulator(HttpEmulator()).build_target_config(
        max_queries_per_month=47, concurrency=1
    )
    assert (
        run_audit(write_audit(tmp_path, targets=[target]), tmp_path / "out").verdict == "measured"
    )


def test_large_paid_plan_requires_query_limit(tmp_path, start_emulator):
    service = start_emulator(GoogleEmulator())
    with pytest.raises(InputError, match=r"1004 paid queries.*max_queries"):
        run_audit(
            write_audit(tmp_path, images=251, targets=[service.build_target_config()]),
            tmp_path / "out",
        )
    assert service.received_image_count == 0


def test_failed_batches_fit_default_query_limit_of_small_plan(tmp_path, start_emulator):
    service = start_emulator(GoogleEmulator(script=[None] + ["server"] * 5))
    report = run_audit(
        write_audit(tmp_path, targets=[service.build_target_config()]), tmp_path / "out"
    )
    assert report.result("google", "sea").scored == 12


@pytest.mark.usefixtures("frozen_clock")
def test_stop_reason_names_reached_query_limit(tmp_path, start_emulator):
    # A second batch of two exceeds the monthly limit, but even one image exceeds the run's.
    target = start_emulator(GoogleEmulator()).build_target_config(
        max_queries=3, max_queries_per_month=4
    )
    report = run_audit(write_audit(tmp_path, targets=[target]), tmp_path / "out")
    assert "max_queries = 3 is reached" in report.targets[0].reasons[0]


DAMAGE_FUNCTIONS = {
    "overwritten": lambda path: path.write_bytes(b"junk" * 1000),
    "emptied": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:5000]),
}


@pytest.mark.usefixtures("frozen_clock")
def test_damaged_ledger_is_named_and_sends_nothing(tmp_path, start_emulator):
    service = start_emulator(HttpEmulator())
    target = service.build_target_config(max_queries_per_month=10)
    audit = write_audit(tmp_path, images=2, targets=[target])
    run_audit(audit)
    ledger = tmp_path / "runs/shop/ledger.sqlite"
    content = ledger.read_bytes()
    for damage_file in DAMAGE_FUNCTIONS.values():
        ledger.write_bytes(content)
        damage_file(ledger)
        with pytest.raises(InputError, match=r"ledger\.sqlite is damaged"):
            run_audit(audit)
    assert service.received_image_count == 8
    ledger.unlink()
    run_audit(audit)
    assert service.received_image_count == 10


@pytest.mark.usefixtures("frozen_clock")
@pytest.mark.parametrize("damage", [*DAMAGE_FUNCTIONS, "deleted"])
def test_damaged_run_database_resets_no_limit(tmp_path, start_emulator, damage):
    service = start_emulator(HttpEmulator())
    audit = write_audit(tmp_path, images=2, targets=[service.build_target_config(max_queries=4)])
    run_audit(audit)
    [path] = tmp_path.glob("runs/shop/2*/answers.sqlite")
    DAMAGE_FUNCTIONS.get(damage, Path.unlink)(path)
    with pytest.raises(InputError, match=re.escape(str(path))):
        run_audit(audit, path.parent)
    write_audit(tmp_path, targets=[service.build_target_config(max_queries_per_month=4)])
    with pytest.raises(InputError, match=re.escape(str(path))):
        run_audit(audit)
    assert service.received_image_count == 4
