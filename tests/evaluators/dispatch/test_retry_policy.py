import pytest

from sea_eval.evaluators.dispatch.retry_policy import Action, choose_action, compute_retry_delay
from sea_eval.evaluators.faults import Fault, ServiceError

TRANSIENT_FAULTS = [Fault.PASSING, Fault.THROTTLED, Fault.UNREACHABLE]


def create_errors(fault, count=1, retry_after=0.0):
    return [ServiceError(fault, "detail", retry_after)] * count


@pytest.mark.parametrize("fault", TRANSIENT_FAULTS)
def test_transient_error_is_retried_12_times_then_recorded(fault):
    actions = [choose_action(create_errors(fault, count)) for count in range(1, 14)]
    assert actions == [Action.RETRY] * 12 + [Action.RECORD]


def test_repeat_failure_is_retried_3_times():
    actions = [
        choose_action(create_errors(Fault.PASSING, count), is_repeat_failure=True)
        for count in range(1, 5)
    ]
    assert actions == [Action.RETRY] * 3 + [Action.RECORD]


@pytest.mark.parametrize("fault", [Fault.CREDENTIALS, Fault.QUOTA, Fault.SETUP])
def test_permanent_error_stops_target_without_recording(fault):
    assert choose_action(create_errors(fault)) is Action.STOP


@pytest.mark.parametrize(("retry_after", "expected"), [(120, Action.RETRY), (121, Action.STOP)])
def test_retry_after_above_120_seconds_stops_target(retry_after, expected):
    assert choose_action(create_errors(Fault.THROTTLED, retry_after=retry_after)) is expected


def test_outage_records_and_stops():
    action = choose_action(create_errors(Fault.PASSING), is_outage=True)
    assert action == Action.RECORD | Action.STOP


@pytest.mark.parametrize(("fault", "attempt_count"), [(Fault.PASSING, 13), (Fault.UNREACHABLE, 3)])
def test_failed_probe_stops_target(fault, attempt_count):
    errors = create_errors(fault, attempt_count)
    assert choose_action(errors[:-1], is_probe=True) is Action.RETRY
    assert choose_action(errors, is_probe=True) == Action.RECORD | Action.STOP


def test_probe_counts_only_consecutive_connection_errors():
    refused = create_errors(Fault.UNREACHABLE, 2)
    errors = [*refused, *create_errors(Fault.PASSING), *refused]
    assert choose_action(errors, is_probe=True) is Action.RETRY


@pytest.mark.parametrize(
    ("fault", "is_probe", "expected_delays"),
    [
        (Fault.PASSING, False, [0.5, 1, 2, 4, 4]),
        (Fault.PASSING, True, [0.5, 1, 1, 1, 1]),
        (Fault.THROTTLED, False, [1.5, 3, 6, 12, 12]),
        (Fault.THROTTLED, True, [1.5, 3, 6, 12, 12]),
    ],
)
def test_retry_delay_doubles_up_to_limit(fault, is_probe, expected_delays):
    delays = [
        compute_retry_delay(create_errors(fault, count), 0.5, is_probe=is_probe)
        for count in range(1, 6)
    ]
    assert delays == expected_delays


def test_retry_delay_is_at_least_retry_after():
    assert compute_retry_delay(create_errors(Fault.THROTTLED, retry_after=30), 0.5) == 30
