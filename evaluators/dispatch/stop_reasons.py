"""The messages for a stopped hosted target. Each names the cause and the fix."""

from typing import Any

from sea_eval.evaluators.answers import Answer, Status
from sea_eval.evaluators.dispatch.retry_policy import MAX_RETRY_AFTER_SECONDS
from sea_eval.evaluators.faults import Fault, ServiceError
from sea_eval.evaluators.hosted import HostedAdapter


def describe_error(adapter: HostedAdapter[Any], error: ServiceError) -> str:
    """Describe an `error` that is not retryable, or that persisted through all retries."""
    if error.fault is Fault.CREDENTIALS:
        cause, fix = "refused the credentials", f"check {adapter.credentials_hint}"
    elif error.fault is Fault.QUOTA:
        cause, fix = "reports that the quota or balance is exhausted", "add quota or credit"
    elif error.fault is Fault.SETUP:
        cause, fix = "cannot be queried with these settings", "check the target's settings"
    elif error.retry_after > MAX_RETRY_AFTER_SECONDS:
        cause, fix = f"sent a Retry-After of {error.retry_after:.0f} s", "wait that long"
    elif error.fault is Fault.THROTTLED:
        cause, fix = "keeps throttling", "check the quota or lower requests_per_second"
    else:
        cause, fix = "is not responding", "check the endpoint and that the service is running"
    return f"{adapter.host} {cause} ({error}); {fix}"


def describe_rejections(host: str, latest_answer: Answer) -> str:
    """Describe a sequence of unusable responses, quoting the latest."""
    verbs = {Status.FAILED: "rejects", Status.REFUSED: "refuses"}
    return (
        f"{host} {verbs.get(latest_answer.status, 'returns an empty response for')} every image"
        f" ({latest_answer.detail or 'no labels'}); check the target's settings and the images"
    )


def describe_query_limit(reason: str, was_throttled: bool, last_error: ServiceError | None) -> str:
    """Extend the budget's `reason` with the errors whose retries consumed the query limit."""
    if was_throttled:
        reason += ", and lower requests_per_second, because the service throttled requests"
    if last_error:
        reason += f" (retries count toward the limit; the last error was {last_error})"
    return reason
