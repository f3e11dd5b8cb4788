from contextlib import closing

import pytest

from sea_eval.evaluators.answers import Answer, Query, Status
from tests.evaluators.dispatch.stubs import StubAdapter, fail_on_colours, join_thread, start_thread
from tests.helpers.dispatching import DispatchHarness, connect_emulator
from tests.helpers.polling import wait_until


@pytest.mark.parametrize("success_count", [0, 3])
def test_consecutive_rejections_stop_target_and_stay_retryable(service, success_count):
    service.script = [None] * success_count + ["bad-image"] * 100
    with connect_emulator(service, concurrency=1) as harness:
        responses = harness.send_queries(60)
    assert "rejects every image" in harness.stop_reason
    statuses = {responses[image_id].status for image_id in responses if image_id >= success_count}
    assert statuses == {Status.UNREACHED}
    assert service.received_image_count < 25


def test_isolated_rejections_become_final(service):
    service.predict_labels = fail_on_colours("bad-image", ["red", "blue"])
    with connect_emulator(service, concurrency=1) as harness:
        responses = harness.send_queries(45)
    statuses = [responses[image_id].status for image_id in range(45)]
    assert statuses == [Status.FAILED, Status.OK, Status.FAILED] * 15
    assert service.received_image_count == 45


def test_consecutive_rejections_stay_retryable_after_recovery(service):
    service.script = [None] * 3 + ["bad-image"] * 8
    with connect_emulator(service, concurrency=1) as harness:
        for start in (0, 7):  # the rejections span a shard boundary
            harness.dispatcher.send_queries(harness.create_queries(7, start))
    statuses = [harness.responses[image_id].status for image_id in range(14)]
    assert statuses == [Status.OK] * 3 + [Status.UNREACHED] * 8 + [Status.OK] * 3


def test_success_of_earlier_request_does_not_confirm_rejection():
    def get_answer(png):
        if png == b"early":
            wait_until(lambda: harness.saved_responses)
        return Answer(text="cat") if png == b"early" else Answer(Status.FAILED)

    with closing(DispatchHarness(StubAdapter(get_answer))) as harness:
        thread = start_thread(harness.dispatcher.send_queries, [Query(0, "clean", b"early")])
        wait_until(lambda: harness.adapter.batches)
        harness.dispatcher.send_queries([Query(1, "clean", b"late")])
        join_thread(thread)
    statuses = [harness.responses[image_id].status for image_id in (0, 1)]
    assert statuses == [Status.OK, Status.UNREACHED]
