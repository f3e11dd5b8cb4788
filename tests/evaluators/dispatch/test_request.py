import time
from email.utils import formatdate

import pytest

from sea_eval.evaluators.answers import Answer, Query, Status
from sea_eval.evaluators.dispatch.request import send_request
from sea_eval.evaluators.faults import Fault, ServiceError, build_http_error
from tests.evaluators.dispatch.stubs import StubAdapter

QUERIES = [Query(0, "clean", b"first"), Query(1, "clean", b"second")]


@pytest.mark.parametrize(
    ("fault", "expected_status", "expected_fault"),
    [
        (Fault.MODERATED, Status.REFUSED, None),
        (Fault.REJECTED, Status.FAILED, Fault.REJECTED),
        (Fault.THROTTLED, Status.UNREACHED, Fault.THROTTLED),
        (Fault.QUOTA, Status.UNREACHED, Fault.QUOTA),
    ],
)
def test_send_request_converts_error_to_responses(fault, expected_status, expected_fault):
    def raise_error(png):
        raise ServiceError(fault, "detail")

    responses, error = send_request(StubAdapter(raise_error), QUERIES)
    assert responses == [(query, Answer(expected_status, detail="detail")) for query in QUERIES]
    assert (error and error.fault) is expected_fault


def test_send_request_reports_partial_batch_as_transient_error():
    answers = {b"first": Answer(text="cat"), b"second": Answer(Status.UNREACHED, detail="busy")}
    responses, error = send_request(StubAdapter(answers.get), QUERIES)
    assert [answer for _, answer in responses] == list(answers.values())
    assert (error.fault, str(error)) == (Fault.PASSING, "busy")


def test_send_request_reports_wrong_response_count():
    adapter = StubAdapter()
    adapter.ask = lambda images, prompt: [Answer(text="cat")]
    assert "received 1 responses for 2 images" in str(send_request(adapter, QUERIES)[1])


def test_retry_after_accepts_date_and_ignores_invalid_value():
    date = formatdate(time.time() + 1000, usegmt=True)
    assert 900 < build_http_error(429, "", {"retry-after": date}).retry_after <= 1000
    assert build_http_error(429, "", {"retry-after": "soon"}).retry_after == 0
