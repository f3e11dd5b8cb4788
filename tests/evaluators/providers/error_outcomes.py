"""The check that the tests of each provider apply to its error responses."""

from sea_eval.evaluators.answers import Status
from tests.helpers.dispatching import connect_emulator


def assert_error_outcome(emulator_class, response, expected):
    """Assert the outcome of a query whose first attempt gets `response`.

    Args:
        emulator_class: The provider's emulator.
        response: The scripted response, which follows one successful probe.
        expected: The query's final status, or a substring of the target's stop reason.
    """
    with emulator_class(script=[None, response]) as service, connect_emulator(service) as harness:
        harness.probe_target()
        responses = harness.send_queries(harness.create_queries(1, start=1))
    if isinstance(expected, Status):
        assert (responses[1].status, harness.stop_reason) == (expected, None)
    else:
        assert expected in harness.stop_reason
        assert 1 not in responses
    assert service.received_image_count == (3 if expected is Status.OK else 2)
