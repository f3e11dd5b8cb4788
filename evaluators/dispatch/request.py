"""A request to a hosted target, and the conversion of its result into storable responses."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sea_eval.evaluators.answers import Answer, Label, Query, Status
from sea_eval.evaluators.faults import (
    Fault,
    ServiceError,
    convert_to_service_error,
    truncate_message,
)
from sea_eval.evaluators.hosted import HostedAdapter
from sea_eval.evaluators.redaction import redact_secrets, redact_values

_STATUS_BY_FAULT = {Fault.MODERATED: Status.REFUSED, Fault.REJECTED: Status.FAILED}


@dataclass(eq=False)
class Request:
    """One batch of queries and the history of its attempts.

    Attributes:
        queries: The queries that have no response yet.
        alternates: For a probe, the queries that its retries use in rotation.
        is_resend: Whether this is the second attempt at an image that the service rejected.
        errors: The error of each failed attempt.
        rejected_queries: The rejected queries that must be resent individually.
        admitted_at: The monotonic time at which the circuit breaker allowed the last attempt.
        due_at: The monotonic time before which the request must not be retried.
    """

    queries: list[Query]
    alternates: Iterator[Query] | None = None
    is_resend: bool = False
    errors: list[ServiceError] = field(default_factory=list)
    rejected_queries: list[Query] = field(default_factory=list)
    admitted_at: float = 0.0
    due_at: float = 0.0

    def split_batch(self) -> list["Request"]:
        """Return a request for each non-empty half of the queries, with this one's history."""
        middle = len(self.queries) // 2
        return [
            replace(self, queries=half, errors=list(self.errors), rejected_queries=[])
            for half in (self.queries[:middle], self.queries[middle:])
            if half
        ]

    def pop_resends(self) -> list["Request"]:
        """Remove the rejected queries, and return a request for each."""
        queries, self.rejected_queries = self.rejected_queries, []
        return [Request([query], self.alternates, is_resend=True) for query in queries]


def send_request(
    adapter: HostedAdapter[Any], queries: Sequence[Query]
) -> tuple[list[tuple[Query, Answer]], ServiceError | None]:
    """Call `adapter.ask` once. No exception of the adapter propagates.

    Returns:
        A redacted response for every query, and the error if any. The status is FAILED for a
        rejected image and UNREACHED after any other error. Moderation is a refusal, not an error.
    """
    try:
        answers = _call_adapter(adapter, queries)
        responses = list(zip(queries, map(_redact_answer, answers), strict=True))
    except Exception as exception:
        with redact_values(adapter.private_values):
            error = convert_to_service_error(exception)
        answer = Answer(_STATUS_BY_FAULT.get(error.fault, Status.UNREACHED), detail=str(error))
        is_refusal = answer.status is Status.REFUSED
        return [(query, answer) for query in queries], None if is_refusal else error
    details = [answer.detail for _, answer in responses if answer.status is Status.UNREACHED]
    return responses, ServiceError(Fault.PASSING, details[-1]) if details else None


def _call_adapter(adapter: HostedAdapter[Any], queries: Sequence[Query]) -> list[Answer]:
    """Return one response per query. Only its `detail` is redacted of the private settings."""
    with redact_values(adapter.private_values):  # not the labels, which the settings may list
        answers = adapter.ask([query.png for query in queries], queries[0].prompt)
        if len(answers) != len(queries):
            detail = f"received {len(answers)} responses for {len(queries)} images"
            raise ServiceError(Fault.PASSING, detail)
        return [replace(answer, detail=truncate_message(answer.detail)) for answer in answers]


def _redact_answer(answer: Answer) -> Answer:
    labels = tuple(
        Label(redact_secrets(label.name), label.id and redact_secrets(label.id), label.score)
        for label in answer.labels
    )
    return replace(answer, labels=labels, text=redact_secrets(answer.text))
