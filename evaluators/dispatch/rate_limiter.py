"""The rate limit and the concurrency limit that all targets of one account share."""

import math
import threading
import time
from collections.abc import Hashable

from sea_eval.evaluators.dispatch.sliding_window import SlidingWindow
from sea_eval.files import hash_values

# Network jitter compresses the intervals between requests, so the window exceeds one second.
WINDOW_SECONDS = 1.05
MAX_CATCH_UP_SECONDS = 0.1  # a shorter delay is recovered by issuing later permits earlier
THROTTLED_RATE_FACTOR = 0.75
RECOVERY_FRACTION = 0.01  # of the configured rate, restored by each successful response
MAX_RECOVERY_FACTOR = 1.1  # with faster growth, a strict service throttles every other request
MIN_REQUESTS_PER_SECOND = 1 / 15  # throttling does not reduce the rate below this


class RateLimiter:
    """Issues evenly spaced permits, at a rate that falls on throttling and recovers on success.

    Args:
        name: Limiters with equal names count each other's requests, across processes.
    """

    def __init__(self, name: str | None = None) -> None:
        self._condition = threading.Condition()
        self._client_limits: dict[object, tuple[float, int]] = {}
        self._max_rate, self._max_concurrency = 1.0, 1
        self._in_flight_count = 0
        self._rate_fraction = 1.0
        self._next_permit_at = self._paused_until = self._reduced_at = -math.inf
        self._permit_window = SlidingWindow(name and f"{name}-permits")
        self._write_window = SlidingWindow(name and f"{name}-writes")

    @property
    def rate(self) -> float:
        """The current rate, in requests per second."""
        return self._max_rate * self._rate_fraction

    def register_client(
        self, client: object, requests_per_second: float, max_concurrency: int
    ) -> None:
        """Add the limits of `client`. The strictest limits apply to all clients."""
        with self._condition:
            self._client_limits[client] = requests_per_second, max_concurrency
            self._update_limits()

    def unregister_client(self, client: object) -> None:
        """Remove the limits of `client`. Removing the last client restores the full rate."""
        with self._condition:
            self._client_limits.pop(client, None)
            if self._client_limits:
                self._update_limits()
            else:
                self._rate_fraction = 1.0

    def acquire_permit(self, cancelled: threading.Event) -> bool:
        """Block until a request may start.

        Args:
            cancelled: Ends the wait. After setting it, call `notify_waiters`.

        Returns:
            False if cancelled. Otherwise True, and the caller must call `release_permit`.
        """
        with self._condition:
            while not cancelled.is_set():
                now = time.monotonic()
                delay = max(self._next_permit_at, self._paused_until) - now
                if self._in_flight_count >= self._max_concurrency:
                    delay = math.inf
                if delay <= 0 and not (delay := self._count_permit()):
                    if now - self._next_permit_at >= MAX_CATCH_UP_SECONDS:
                        self._next_permit_at = now
                    self._next_permit_at += WINDOW_SECONDS / self.rate
                    self._in_flight_count += 1
                    return True
                self._condition.wait(min(delay, threading.TIMEOUT_MAX))
            return False

    def release_permit(self) -> None:
        with self._condition:
            self._in_flight_count -= 1
            self._condition.notify_all()

    def notify_waiters(self) -> None:
        """Make every thread in `acquire_permit` check its `cancelled` event."""
        with self._condition:
            self._condition.notify_all()

    def wait_before_write(self) -> None:
        """Enforce the rate at the socket too: a handshake or a token fetch delays some requests."""
        while delay := self._write_window.add_request(math.ceil(self._max_rate), WINDOW_SECONDS):
            time.sleep(delay)

    def record_success(self) -> None:
        """Restore part of the configured rate."""
        with self._condition:
            fraction = self._rate_fraction
            self._rate_fraction = min(
                1.0, fraction + RECOVERY_FRACTION, fraction * MAX_RECOVERY_FACTOR
            )

    def record_throttling(self, sent_at: float, retry_after: float) -> None:
        """Issue no permit for `retry_after` seconds, and reduce the rate once per burst.

        Args:
            sent_at: The monotonic time at which the throttled request was sent. A request sent
                before the last reduction reflects the previous rate, and causes no further one.
            retry_after: The response's Retry-After in seconds, or 0.
        """
        with self._condition:
            now = time.monotonic()
            self._paused_until = max(self._paused_until, now + retry_after)
            if sent_at > self._reduced_at:
                reduced_rate = max(self.rate * THROTTLED_RATE_FACTOR, MIN_REQUESTS_PER_SECOND)
                self._rate_fraction, self._reduced_at = min(1.0, reduced_rate / self._max_rate), now

    def _count_permit(self) -> float:
        """Count a permit and return 0, or return the seconds until the window has capacity."""
        # The window grows with the rounding, so that several processes keep a fractional rate too.
        count = math.ceil(self._max_rate)
        return self._permit_window.add_request(count, WINDOW_SECONDS * count / self._max_rate)

    def _update_limits(self) -> None:
        self._max_rate = min(rate for rate, _ in self._client_limits.values())
        self._max_concurrency = min(concurrency for _, concurrency in self._client_limits.values())
        self._condition.notify_all()


_rate_limiters: dict[Hashable, RateLimiter] = {}


def get_rate_limiter(account: Hashable) -> RateLimiter:
    """Return this process's rate limiter for `account`."""
    return _rate_limiters.setdefault(account, RateLimiter(hash_values(account)[:16]))
