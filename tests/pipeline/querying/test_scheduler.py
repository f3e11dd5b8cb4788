import signal
import threading
import time

import pytest

from sea_eval import run_audit
from sea_eval.pipeline.progress import Progress
from sea_eval.pipeline.querying import scheduler
from tests.helpers.audits import find_free_port, write_audit
from tests.helpers.emulators.server import rank_colours
from tests.helpers.emulators.services import HttpEmulator, QwenEmulator
from tests.helpers.polling import wait_until


def test_scheduler_cancels_crafting_without_targets_and_resumes_with_fixed_endpoint(
    tmp_path, start_emulator
):
    service = start_emulator(HttpEmulator())
    unreachable = service.build_target_config(endpoint=f"http://127.0.0.1:{find_free_port()}/")
    report = run_audit(write_audit(tmp_path, targets=[unreachable]), tmp_path / "out")
    assert (report.verdict, report.attacks[0].images) == ("inconclusive", 0)
    fixed_audit = write_audit(tmp_path, targets=[service.build_target_config()])
    assert run_audit(fixed_audit, tmp_path / "out").verdict == "measured"


def test_scheduler_reports_unreachable_target_before_crafting_and_continues(
    tmp_path, start_emulator, monkeypatch
):
    monkeypatch.setattr(scheduler, "PROBE_TIMEOUT_SECONDS", 600)  # sufficient on any machine
    events = []

    class RecordingProgress(Progress):
        def report_progress(self, step, completed, total):
            events.append(step)

        def report_message(self, message):
            events.append(message.partition(":")[0])

    service = start_emulator(HttpEmulator())
    unreachable = service.build_target_config(
        name="unreachable", endpoint=f"http://127.0.0.1:{find_free_port()}/"
    )
    audit = write_audit(tmp_path, targets=[unreachable, service.build_target_config()])
    report = run_audit(audit, tmp_path / "out", progress=RecordingProgress())
    assert events.index("unreachable stopped") < events.index("craft sea")
    assert [target.verdict for target in report.targets] == ["inconclusive", "measured"]


def test_scheduler_does_not_block_on_stalled_target(tmp_path, start_emulator):
    fast, wait_results = start_emulator(QwenEmulator()), []

    def wait_for_fast_target(image, prompt):
        if stalled.received_image_count > 1:  # after the probe
            wait_results.append(
                wait_until(lambda: fast.received_image_count == 160, timeout_seconds=60)
            )
        return rank_colours(image, prompt)

    stalled = start_emulator(HttpEmulator(predict_labels=wait_for_fast_target))
    audit = write_audit(
        tmp_path,
        images=40,
        targets=[stalled.build_target_config(timeout=90), fast.build_target_config()],
    )
    assert run_audit(audit, tmp_path / "out").verdict == "measured"
    assert len(wait_results) == 159


def test_scheduler_overlaps_queries_with_crafting(tmp_path, start_emulator):
    service = start_emulator(HttpEmulator())

    class BlockingProgress(Progress):
        def report_progress(self, step, completed, total):
            if step == "craft sea" and 16 < completed < 32:
                wait_until(lambda: service.received_image_count >= 64, timeout_seconds=60)

    audit = write_audit(tmp_path, images=32, targets=[service.build_target_config()])
    assert run_audit(audit, tmp_path / "out", progress=BlockingProgress()).verdict == "measured"


@pytest.mark.parametrize("command", ["check", "run"])
def test_scheduler_handles_sigint_on_other_thread_during_probe(
    tmp_path, run_cli, start_emulator, monkeypatch, command
):
    ended, timed_out = threading.Event(), threading.Event()

    def send_sigint_and_hang(*arguments):
        if service.received_image_count == 1:
            time.sleep(0.2)  # so that the command is blocked in its wait
            signal.pthread_kill(threading.get_ident(), signal.SIGINT)
            if not ended.wait(60):
                timed_out.set()
        return rank_colours(*arguments)

    monkeypatch.setattr(scheduler, "PROBE_TIMEOUT_SECONDS", 0)
    service = start_emulator(HttpEmulator(predict_labels=send_sigint_and_hang))
    exit_code, _ = run_cli(
        command, write_audit(tmp_path, targets=[service.build_target_config(timeout=3600)])
    )
    ended.set()
    assert (exit_code, timed_out.is_set()) == (130, False)


def test_scheduler_raises_error_of_background_thread(tmp_path, start_emulator):
    class FailingProgress(Progress):
        def report_progress(self, step, completed, total):
            if step == "query http" and completed > 5:
                raise OSError("No space left on device")

    service = start_emulator(HttpEmulator())
    audit = write_audit(tmp_path, images=40, targets=[service.build_target_config(concurrency=1)])
    with pytest.raises(OSError, match="No space"):
        run_audit(audit, tmp_path / "out", progress=FailingProgress())
    assert service.received_image_count == 6
