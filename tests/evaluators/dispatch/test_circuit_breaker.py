import pytest

from sea_eval.evaluators.answers import Query, Status
from sea_eval.evaluators.dispatch import circuit_breaker, rate_limiter
from sea_eval.evaluators.dispatch.circuit_breaker import CircuitBreaker
from sea_eval.evaluators.dispatch.retry_policy import MAX_RETRIES
from sea_eval.evaluators.faults import Fault
from tests.evaluators.dispatch.stubs import fail_on_colours
from tests.helpers.dispatching import connect_emulator


@pytest.mark.parametrize(("image_count", "is_open"), [(2, False), (3, True)])
def test_circuit_opens_after_six_failures_on_three_images(image_count, is_open):
    breaker = CircuitBreaker(backoff_seconds=1)
    for attempt in range(6):
        assert not breaker.record_failure(Fault.PASSING, attempt % image_count, 0, now=1)
    assert [breaker.allow_request(now) for now in (1, 1.5, 2)] == [True, not is_open, True]
    breaker.record_success(now=2)
    assert breaker.allow_request(2)


def test_circuit_breaker_ignores_failures_admitted_before_last_success():
    breaker = CircuitBreaker(backoff_seconds=1)
    breaker.record_success(now=5)
    assert not any(breaker.record_failure(Fault.PASSING, index, 4, now=900) for index in range(20))


@pytest.mark.parametrize(("was_idle", "is_outage"), [(False, True), (True, False)])
def test_outage_timeout_excludes_idle_time(was_idle, is_outage):
    breaker = CircuitBreaker(backoff_seconds=0.5)
    for image_id in range(2):
        breaker.record_failure(Fault.PASSING, image_id, 0, now=1)
    if was_idle:
        breaker.reset_timeout()
    assert breaker.record_failure(Fault.PASSING, 2, 60, now=61) == is_outage


@pytest.mark.parametrize(
    ("fault", "expected_reason"),
    [("server", "is not responding"), ("throttle", "keeps throttling")],
)
def test_outage_stops_target(service, fault, expected_reason, monkeypatch):
    monkeypatch.setattr(rate_limiter, "MIN_REQUESTS_PER_SECOND", 100)
    service.script = [None] * 5 + [fault] * 1000
    with connect_emulator(service, backoff=0.003) as harness:
        harness.send_queries(5)  # separately, because a late success would reset the failure count
        responses = harness.send_queries(harness.create_queries(195, start=5))
    assert expected_reason in harness.stop_reason
    assert sum(answer.status is Status.OK for answer in responses.values()) == 5
    assert service.received_image_count < 60


def test_hanging_service_stops_target(service, monkeypatch):
    monkeypatch.setattr(circuit_breaker, "OUTAGE_TIMEOUT_SECONDS", 0.3)
    service.script = ["timeout"] * 100
    with connect_emulator(service, backoff=0.001, timeout=0.1) as harness:
        harness.probe_target(5)
    assert "no response within timeout = 0.1 s" in harness.stop_reason
    assert service.received_image_count <= 3


def test_short_outage_loses_no_response(service):
    service.script = [None] * 3 + ["server"] * 12
    with connect_emulator(service) as harness:
        responses = harness.send_queries(30)
    assert [answer.status for answer in responses.values()] == [Status.OK] * 30


def test_server_errors_on_single_image_do_not_stop_target(service):
    service.predict_labels = fail_on_colours("server", ["red"])
    with connect_emulator(service, backoff=0.002) as harness:
        [red_query] = harness.create_queries(1)
        harness.send_queries(
            [Query(0, arm, red_query.png) for arm in ("clean", "sea", "noise", "repeat")]
        )
        assert [answer.status for _, answer in harness.saved_responses] == [Status.UNREACHED] * 4
        assert MAX_RETRIES < service.received_image_count <= 4 * (1 + MAX_RETRIES)
        assert harness.send_queries(harness.create_queries(1, start=1))[1].status is Status.OK
    assert harness.stop_reason is None


def test_timeouts_on_single_image_do_not_stop_target(service, monkeypatch):
    monkeypatch.setattr(circuit_breaker, "OUTAGE_TIMEOUT_SECONDS", 0.1)
    service.script = ["timeout"] * 99
    with connect_emulator(service, backoff=0.001, timeout=0.05) as harness:
        assert harness.send_queries(1)[0].status is Status.UNREACHED
    assert harness.stop_reason is None
