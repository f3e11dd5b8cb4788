"""Distinguishes an outage from intermittent errors and from errors caused by a single image."""

import math

from sea_eval.evaluators.dispatch.retry_policy import THROTTLED_BACKOFF_MULTIPLIER
from sea_eval.evaluators.faults import Fault

MIN_CONSECUTIVE_FAILURES = 6  # to open the circuit
MIN_FAILED_IMAGES = 3  # transient errors on fewer images may be caused by those images
MAX_FAILED_PROBES = 10
MAX_PROBE_INTERVAL_BACKOFFS = 10
OUTAGE_TIMEOUT_SECONDS = 60.0  # of uninterrupted failures, even if there were only three


class CircuitBreaker:
    """Tracks consecutive failures. While the circuit is open, only half-open probes are allowed.

    Not thread-safe. All times are monotonic seconds.

    Attributes:
        next_probe_at: The earliest time at which `allow_request` returns True.
    """

    def __init__(self, backoff_seconds: float) -> None:
        self._backoff_seconds = backoff_seconds
        self.record_success(-math.inf)

    def record_success(self, now: float) -> None:
        """Close the circuit and discard the failure history."""
        self._succeeded_at = now
        self._failing_since = self._opened_at = math.inf
        self._failure_count = self._probe_count = self._failed_probe_count = 0
        self._failed_image_ids: set[int] = set()
        self.next_probe_at = -math.inf
        self._multiplier = 1

    def reset_timeout(self) -> None:
        """Restart the outage timeout after an idle period, which is no evidence of an outage."""
        self._failing_since = math.inf

    def allow_request(self, now: float) -> bool:
        """Return whether a request may be sent. In an open circuit, True consumes a probe."""
        is_allowed = now >= self.next_probe_at
        if is_allowed and now >= self._opened_at:
            backoffs = min(2**self._probe_count, MAX_PROBE_INTERVAL_BACKOFFS) * self._multiplier
            self.next_probe_at = now + backoffs * self._backoff_seconds
            self._probe_count += 1
        return is_allowed

    def record_failure(self, fault: Fault, image_id: int, admitted_at: float, now: float) -> bool:
        """Count a failed request, unless it was admitted before the last success.

        Args:
            fault: The error category.
            image_id: The request's first image. One image can fail a batch, so it counts as one.
            admitted_at: When `allow_request` allowed the request.
            now: The current time.

        Returns:
            Whether the service is down, so that the target must stop.
        """
        if admitted_at < self._succeeded_at:
            return False
        self._failure_count += 1
        self._failed_probe_count += admitted_at > self._opened_at
        self._failed_image_ids.add(image_id)
        self._failing_since = min(self._failing_since, admitted_at)
        self._multiplier = THROTTLED_BACKOFF_MULTIPLIER if fault is Fault.THROTTLED else 1
        is_widespread = (
            len(self._failed_image_ids) >= MIN_FAILED_IMAGES or fault is not Fault.PASSING
        )
        if self._failure_count >= MIN_CONSECUTIVE_FAILURES and is_widespread:
            self._opened_at = min(self._opened_at, now)
        # The timeout exceeds the total delay of one request's retries, for any `backoff`.
        timeout = max(OUTAGE_TIMEOUT_SECONDS, 120 * self._backoff_seconds) * self._multiplier
        has_timed_out = self._failure_count >= 3 and now - self._failing_since >= timeout
        return (has_timed_out and is_widespread) or self._failed_probe_count >= MAX_FAILED_PROBES
