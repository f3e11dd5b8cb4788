"""Polling for a condition that another thread or process makes true."""

import time

POLL_INTERVAL_SECONDS = 0.01


def wait_until(condition, timeout_seconds=180):
    """Call `condition` until it returns a truthy value, and return that value.

    The timeout only ends a test that hangs, so it is long enough for a heavily loaded machine.
    """
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition} is still false after {timeout_seconds} s"
        time.sleep(POLL_INTERVAL_SECONDS)
    return value
