import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import pytest

from sea_eval.evaluators.answers import Answer, Query, Status
from sea_eval.evaluators.dispatch.circuit_breaker import CircuitBreaker
from sea_eval.evaluators.dispatch.hosted_dispatcher import SPARE_WORKER_COUNT, HostedDispatcher
from sea_eval.evaluators.dispatch.rate_limiter import RateLimiter
from sea_eval.evaluators.faults import Fault, ServiceError
from sea_eval.evaluators.secrets import Secrets
from tests.evaluators.dispatch.stubs import StubAdapter, fail_on_colours, join_thread, start_thread
from tests.helpers.dispatching import DispatchHarness, connect_emulator, create_adapter
from tests.helpers.polling import wait_until


def test_concurrent_shards_keep_order_and_concurrency_limit(service):
    service.latency = 0.01
    with connect_emulator(service, concurrency=1) as harness:
        thread = start_thread(harness.send_queries, 10)
        wait_until(lambda: service.log)
        harness.send_queries(harness.create_queries(10, start=10))
        join_thread(thread)
    assert [query.image_id for query, _ in harness.saved_responses] == list(range(20))
    assert service.peak_concurrency == 1


def test_workers_are_reused_and_exit_on_close():
    workers = set()

    def get_answer(png):
        workers.add(threading.current_thread())
        return Answer(text="cat")

    with closing(DispatchHarness(StubAdapter(get_answer, concurrency=2))) as harness:
        assert len(harness.send_queries(50)) == 50
    assert len(workers) <= 2 + SPARE_WORKER_COUNT
    for worker in workers:
        join_thread(worker)


def test_retry_delay_grows(service):
    service.script = ["server"] * 4
    with connect_emulator(service, backoff=0.02) as harness:
        harness.send_queries(1)
    delays = [later.time - earlier.time for earlier, later in pairwise(service.log)]
    pairs = zip(delays, (0.01, 0.02, 0.04, 0.08), strict=True)
    assert all(delay >= minimum for delay, minimum in pairs)


def test_probe_retries_with_next_image(service):
    service.predict_labels = fail_on_colours("server", ["red"])
    with connect_emulator(service) as harness:
        harness.probe_target(5)
    assert (list(harness.responses), service.received_image_count, harness.stop_reason) == (
        [1],
        2,
        None,
    )


def test_cancellation_ends_backoff_and_permit_waits(service):
    service.script = ["server"]
    with connect_emulator(service, backoff=600, requests_per_second=0.001) as harness:
        thread = start_thread(harness.send_queries, 5)
        wait_until(lambda: service.log)
        harness.dispatcher.cancel_requests()
        join_thread(thread)
    assert (harness.saved_responses, harness.stop_reason, harness.reserved_count) == ([], None, 1)


def test_cancellation_saves_responses_only_until_shutdown_timeout():
    releases = {b"early": threading.Event(), b"late": threading.Event()}
    adapter = StubAdapter(lambda png: releases[png].wait() and Answer(text="cat"))
    with closing(DispatchHarness(adapter)) as harness:
        thread = start_thread(
            harness.send_queries, [Query(0, "clean", b"late"), Query(1, "clean", b"early")]
        )
        wait_until(lambda: len(adapter.batches) == 2)
        harness.dispatcher.cancel_requests()
        releases[b"early"].set()
        join_thread(thread)
        releases[b"late"].set()
        time.sleep(0.1)
    assert list(harness.responses) == [1]


@pytest.mark.slow
def test_sigint_ends_process_while_request_hangs(service):
    service.script = ["timeout"]
    program = (
        "import signal\n"
        f"from {__name__} import send_single_query\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"send_single_query({service.build_target_config(timeout=600)}, {service.environment})"
    )
    command, root = [sys.executable, "-c", program], Path(__file__).parents[3]
    with subprocess.Popen(command, cwd=root, stderr=subprocess.PIPE) as process:
        try:
            wait_until(lambda: service.log)
            process.send_signal(signal.SIGINT)
            assert b"KeyboardInterrupt" in process.communicate(timeout=30)[1]
        finally:
            process.kill()


def send_single_query(target_config, secrets):
    """The entry point of the subprocess in the SIGINT test."""
    adapter = create_adapter(target_config)
    adapter.connect(Secrets(secrets))
    DispatchHarness(adapter).send_queries(1)


@pytest.mark.parametrize("failing_callback", ["save", "reserve"])
def test_callback_error_stops_sending_and_is_raised(failing_callback, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    # The worst thread order: the next request gets its permit while this worker is suspended.
    release = RateLimiter.release_permit
    monkeypatch.setattr(
        RateLimiter, "release_permit", lambda limiter: (release(limiter), time.sleep(0.3))
    )
    adapter = StubAdapter(concurrency=1, requests_per_second=20)
    reserve_queries = raise_disk_full if failing_callback == "reserve" else lambda _: None
    dispatcher = HostedDispatcher(adapter, reserve_queries, raise_disk_full, batch_size=1)
    with closing(dispatcher), pytest.raises(OSError, match="No space"):
        dispatcher.send_queries([Query(image_id, "clean", b"") for image_id in range(50)])
    assert len(adapter.batches) == (failing_callback == "save")


def test_batches_respect_size_and_byte_limits():
    adapter = StubAdapter(concurrency=1)
    adapter.batch_size, adapter.max_batch_bytes = 3, 10
    sizes = [1, 1, 1, 1, 9, 11, 5, 6]
    queries = [Query(image_id, "clean", bytes(size)) for image_id, size in enumerate(sizes)]
    with closing(DispatchHarness(adapter)) as harness:
        responses = harness.send_queries(queries)
    assert [list(map(len, batch)) for batch in adapter.batches] == [[1, 1, 1], [1, 9], [5], [6]]
    assert responses[5].status is Status.FAILED


def test_last_batch_is_truncated_to_query_limit():
    adapter = StubAdapter(concurrency=1)
    adapter.batch_size = 4
    with closing(DispatchHarness(adapter, query_limit=10)) as harness:
        assert list(harness.send_queries(20)) == list(range(10))
    assert [len(batch) for batch in adapter.batches] == [4, 4, 2]


def test_exception_in_custom_adapter_becomes_stop_reason():
    with closing(DispatchHarness(StubAdapter(lambda png: {}["label"]))) as harness:
        assert harness.probe_target().status is Status.UNREACHED
    assert "KeyError: 'label'" in harness.stop_reason


@pytest.mark.parametrize(
    ("fault", "expected_sizes"),
    [(Fault.PASSING, [8, 4, 2, *[1] * 10]), (Fault.THROTTLED, [8] * 13)],
)
def test_batch_is_halved_after_transient_error_only(fault, expected_sizes, monkeypatch):
    def get_answer(png):
        if png == b"5":
            raise ServiceError(fault, "emulated")
        return Answer(text="cat")

    monkeypatch.setattr(CircuitBreaker, "record_failure", lambda *_: False)
    adapter = StubAdapter(get_answer)
    adapter.batch_size = 8
    with closing(DispatchHarness(adapter)) as harness:
        responses = harness.send_queries([Query(i, "clean", b"%d" % i) for i in range(8)])
    assert [len(batch) for batch in adapter.batches if b"5" in batch] == expected_sizes
    failed_ids = [i for i in range(8) if responses[i].status is Status.UNREACHED]
    assert failed_ids == ([5] if fault is Fault.PASSING else list(range(8)))
