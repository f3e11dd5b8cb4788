import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from sea_eval.evaluators.answers import Status
from sea_eval.evaluators.dispatch import rate_limiter, sliding_window
from sea_eval.evaluators.dispatch.rate_limiter import RateLimiter
from tests.evaluators.dispatch.stubs import join_thread, start_thread
from tests.helpers.dispatching import connect_emulator
from tests.helpers.emulators.services import BaiduEmulator


def create_limiter(requests_per_second, max_concurrency=8):
    limiter = RateLimiter()
    limiter.register_client("target", requests_per_second, max_concurrency)
    return limiter


def test_rate_limiter_limits_delayed_writes(monkeypatch):
    now_ns = 0

    def advance_clock(seconds):
        nonlocal now_ns
        now_ns += round(seconds * 1e9)

    clock = SimpleNamespace(monotonic_ns=lambda: now_ns, sleep=advance_clock)
    monkeypatch.setattr(rate_limiter, "time", clock)
    monkeypatch.setattr(sliding_window, "time", clock)
    limiter, write_times = create_limiter(3), []
    for delay in (0, 0, 0, 0, 0.9, 0, 0.1, 0, 0, 2, 0, 0, 0):
        advance_clock(delay)
        limiter.wait_before_write()
        write_times.append(now_ns)
    pairs = zip(write_times, write_times[3:], strict=False)
    assert all(fourth - first > 1e9 for first, fourth in pairs)


# A loaded machine logs arrivals late, which compresses their intervals. The next two tests
# therefore measure from a time that must precede the first write.
def test_rate_limit_holds_after_slow_token_fetch():
    with (
        BaiduEmulator(latency=0.6) as baidu,
        connect_emulator(baidu, requests_per_second=2) as harness,
    ):
        harness.send_queries(5)
    arrivals = sorted(entry.time - baidu.issued_at for entry in baidu.log)
    pairs = zip(arrivals, (0, 0, 1, 1, 2), strict=True)
    assert all(arrival >= minimum for arrival, minimum in pairs)
    assert len(baidu.tokens) == 1


def test_targets_with_same_key_share_strictest_limits(service):
    service.latency = 0.05
    with (
        connect_emulator(service, requests_per_second=2, concurrency=1) as slow,
        connect_emulator(service, requests_per_second=100, concurrency=8) as fast,
        ThreadPoolExecutor() as executor,
    ):
        started_at = time.monotonic()
        slow.probe_target()
        results = executor.map(lambda harness: harness.send_queries(2), (slow, fast))
        assert [len(responses) for responses in results] == [2, 2]
    arrivals = [entry.time - started_at for entry in service.log]
    pairs = zip(arrivals, (0, 0.5, 1, 1.5, 2), strict=True)
    assert all(arrival >= minimum for arrival, minimum in pairs)
    assert service.peak_concurrency == 1


def test_rate_limiter_reduces_rate_once_per_throttled_burst():
    limiter, sent_at = create_limiter(10), time.monotonic()
    for _ in range(5):
        limiter.record_throttling(sent_at, 0)
    assert limiter.rate == 10 * rate_limiter.THROTTLED_RATE_FACTOR


def test_rate_limiter_recovers_from_minimum_rate():
    limiter = create_limiter(10)
    for _ in range(50):
        limiter.record_throttling(time.monotonic() + 1, 0)
    assert limiter.rate == pytest.approx(rate_limiter.MIN_REQUESTS_PER_SECOND)
    for _ in range(120):
        limiter.record_success()
    assert limiter.rate == 10


@pytest.mark.parametrize("configured_rate", [1, 5])
@pytest.mark.parametrize("min_interval", [5, 10])
def test_rate_limiter_adapts_to_strict_service_within_default_query_limit(
    configured_rate, min_interval
):
    limiter = create_limiter(configured_rate, 1)
    sent_count = success_count = 0
    elapsed = min_interval
    while success_count < 48:
        sent_count += 1
        if elapsed >= min_interval:
            success_count, elapsed = success_count + 1, 0
            limiter.record_success()
        else:
            limiter.record_throttling(time.monotonic() + 1, 0)
        elapsed += rate_limiter.WINDOW_SECONDS / limiter.rate
    assert sent_count < 80


def test_cancellation_ends_wait_for_permit():
    limiter, cancelled, results = create_limiter(1000, 1), threading.Event(), []
    assert limiter.acquire_permit(cancelled)
    thread = start_thread(lambda: results.append(limiter.acquire_permit(cancelled)))
    cancelled.set()
    limiter.notify_waiters()
    join_thread(thread)
    assert results == [False]


def test_throttled_response_reduces_account_rate(service):
    service.script = ["throttle"] * 3
    with connect_emulator(service) as harness:
        assert harness.probe_target().status is Status.OK
        assert rate_limiter.get_rate_limiter(harness.adapter.rate_limit_key).rate < 100


def test_retry_after_delays_all_requests(service):
    service.script, service.retry_after = ["throttle"], 0.4
    with connect_emulator(service, concurrency=1) as harness:
        assert len(harness.send_queries(3)) == 3
    assert service.log[1].time - service.log[0].time >= 0.4
