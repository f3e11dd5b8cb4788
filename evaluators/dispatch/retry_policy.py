"""Pure functions that decide what follows a failed request, as in docs/reference/hosted.md."""

from collections.abc import Sequence
from enum import Flag, auto

from sea_eval.evaluators.faults import Fault, ServiceError

MAX_RETRIES = 12
MAX_REPEAT_RETRIES = 3  # for an image that has exhausted its retries before
MAX_PROBE_CONNECTION_ERRORS = 3  # consecutive
MAX_RETRY_AFTER_SECONDS = 120.0  # a longer Retry-After means that the quota is exhausted
THROTTLED_BACKOFF_MULTIPLIER = 3  # long enough to outlast a per-minute rate limit


class Action(Flag):
    """What follows a failed attempt. RECORD and STOP can be combined."""

    RETRY = auto()
    RECORD = auto()  # store the queries as UNREACHED, so that a resumed run repeats them
    STOP = auto()  # send nothing more to the target


def is_retryable(error: ServiceError) -> bool:
    """Return whether the same request can succeed without a change by the user."""
    is_transient = error.fault in (Fault.PASSING, Fault.THROTTLED, Fault.UNREACHABLE)
    return is_transient and error.retry_after <= MAX_RETRY_AFTER_SECONDS


def choose_action(
    errors: Sequence[ServiceError],
    *,
    is_probe: bool = False,
    is_repeat_failure: bool = False,
    is_outage: bool = False,
) -> Action:
    """Decide what to do with a request whose last attempt failed.

    Args:
        errors: The error of each attempt so far, oldest first. Rejections and moderation are
            responses about an image, and never appear here.
        is_probe: Whether the request checks that the target responds at all.
        is_repeat_failure: Whether the request's images have exhausted their retries before.
        is_outage: Whether the circuit breaker considers the service down.
    """
    if not is_retryable(errors[-1]):
        return Action.STOP
    recent_faults = [error.fault for error in errors[-MAX_PROBE_CONNECTION_ERRORS:]]
    is_unreachable = recent_faults.count(Fault.UNREACHABLE) == MAX_PROBE_CONNECTION_ERRORS
    is_exhausted = len(errors) > (MAX_REPEAT_RETRIES if is_repeat_failure else MAX_RETRIES)
    if is_outage or (is_probe and (is_exhausted or is_unreachable)):
        return Action.RECORD | Action.STOP
    return Action.RECORD if is_exhausted else Action.RETRY


def compute_retry_delay(
    errors: Sequence[ServiceError], base_seconds: float, *, is_probe: bool = False
) -> float:
    """Return the exponential backoff in seconds, or the last error's Retry-After if longer.

    Args:
        errors: The error of each attempt so far, oldest first.
        base_seconds: The target's `backoff` setting, multiplied by any jitter.
        is_probe: Whether the request is a probe, whose delays are short because crafting waits.
    """
    growth = 2.0 ** (len(errors) - 1)
    if errors[-1].fault is Fault.THROTTLED:
        multiplier = THROTTLED_BACKOFF_MULTIPLIER * min(growth, 8)
    else:
        multiplier = min(growth, 2 if is_probe else 8)
    return max(errors[-1].retry_after, base_seconds * multiplier)
