from tests.helpers import tiny
from tests.helpers.audits import build_local_target, find_free_port, write_audit
from tests.helpers.emulators.services import QwenEmulator


def test_check_prints_parsed_responses(tmp_path, run_cli, start_emulator):
    service = start_emulator(QwenEmulator(predict_labels=lambda *_: "The label is **Dog**."))
    exit_code, output = run_cli(
        "check",
        write_audit(tmp_path, targets=[service.build_target_config(), build_local_target()]),
    )
    colours = [word for word in output.split() if word in tiny.CLASSES]  # response and parsed label
    assert (exit_code, service.received_image_count, output.count(" dog ")) == (0, 3, 3)
    assert colours == ["blue", "blue", "blue", "blue", "red", "red"]
    unreachable = service.build_target_config(
        endpoint=f"http://127.0.0.1:{find_free_port()}/api/v1"
    )
    exit_code, output = run_cli("check", write_audit(tmp_path, targets=[unreachable]))
    assert (exit_code, "is not responding" in output, "resume" in output) == (4, True, False)
