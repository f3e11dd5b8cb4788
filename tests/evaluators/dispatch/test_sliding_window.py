import os
import subprocess
import sys

import pytest

from sea_eval.evaluators.dispatch.rate_limiter import get_rate_limiter
from sea_eval.evaluators.dispatch.sliding_window import SlidingWindow

PERMIT_PROGRAM = """
import threading
from sea_eval.evaluators.dispatch.rate_limiter import get_rate_limiter
limiter = get_rate_limiter(("process test", "key"))
limiter.register_client("target", 0.001, 1)
limiter.acquire_permit(threading.Event())
"""


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


def test_permit_of_other_process_counts_for_same_account_only(tmp_path):
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", PERMIT_PROGRAM], env=environment, check=True, timeout=120)
    for key, must_wait in [("key", True), ("other key", False)]:
        limiter = get_rate_limiter(("process test", key))
        limiter.register_client("target", 0.001, 1)
        assert (limiter._count_permit() > 0) == must_wait


def test_longer_window_does_not_delay_beyond_current_window():
    assert SlidingWindow("shared").add_request(1, 10_000) == 0
    assert 0 < SlidingWindow("shared").add_request(1, 100) <= 100


def test_truncated_file_is_replaced(tmp_path):
    SlidingWindow("shared").add_request(1, 100)
    [path] = tmp_path.glob("*/shared")
    path.write_bytes(b"junk")
    assert SlidingWindow("shared").add_request(1, 100) == 0
    assert SlidingWindow("shared").add_request(1, 100) > 0


def test_inaccessible_directory_still_limits_one_process(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    window = SlidingWindow("shared")
    assert [window.add_request(2, 100) > 0 for _ in range(3)] == [False, False, True]
