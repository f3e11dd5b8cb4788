"""A count of recent requests that all of a user's processes on this machine share."""

import getpass
import os
import tempfile
import threading
import time
from array import array
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock

LOCK_TIMEOUT_SECONDS = 1.0  # a suspended process may hold the lock


class SlidingWindow:
    """Counts each request until it expires.

    Args:
        name: Windows with equal names share their count, through a file of this name. With None,
            or while that file is inaccessible, only this object's requests are counted.
    """

    def __init__(self, name: str | None) -> None:
        self._name, self._lock = name, threading.Lock()
        self._expiry_times = array("q")  # in nanoseconds; the monotonic clock is system-wide

    def add_request(self, max_count: int, window_seconds: float) -> float:
        """Count one request and return 0, or return the seconds until the window has capacity."""
        with self._lock, ExitStack() as stack:
            file = None
            with suppress(OSError, KeyError, ValueError):  # a truncated file is overwritten
                if self._name:
                    path = _create_private_directory() / self._name
                    lock = FileLock(path.with_suffix(".lock"))
                    stack.enter_context(lock.acquire(LOCK_TIMEOUT_SECONDS, poll_interval=0.001))
                    path.touch()
                    file = stack.enter_context(path.open("r+b", buffering=0))
                    self._expiry_times = array("q", file.read())
            delay = self._update_expiry_times(max_count, window_seconds)
            if file:
                with suppress(OSError):
                    file.seek(0)
                    file.write(self._expiry_times)
                    file.truncate()
            return delay

    def _update_expiry_times(self, max_count: int, window_seconds: float) -> float:
        now = time.monotonic_ns()
        latest = min(now + round(window_seconds * 1e9), 2**63 - 1)
        # A later time is from a longer window, or from before a reboot.
        times = sorted(min(expiry, latest) for expiry in self._expiry_times if expiry > now)
        is_full = len(times) >= max_count
        self._expiry_times = array("q", times if is_full else [*times, latest])
        return (times[-max_count] - now) / 1e9 if is_full else 0.0


def _create_private_directory() -> Path:
    """Return this user's directory for windows, or raise `OSError` if another user owns it."""
    user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
    directory = Path(tempfile.gettempdir(), f"sea-eval-rate-limits-{user}")
    directory.mkdir(mode=0o700, exist_ok=True)
    if isinstance(user, int) and directory.lstat().st_uid != user:
        raise PermissionError(f"{directory} belongs to another user")
    return directory
