import pytest

from tests.helpers.dispatching import connect_emulator


def test_stop_reason_quotes_long_retry_after(service):
    service.script, service.retry_after = ["throttle"], 3600
    with connect_emulator(service, concurrency=1) as harness:
        assert harness.send_queries(3) == {}
    assert "Retry-After of 3600 s" in harness.stop_reason


@pytest.mark.parametrize("fault", ["throttle", "server"])
def test_query_limit_reason_suggests_lower_rate_only_after_throttling(service, fault):
    service.script = [fault]
    with connect_emulator(service, query_limit=2) as harness:
        harness.send_queries(2)
    assert ("lower requests_per_second" in harness.stop_reason) == (fault == "throttle")
