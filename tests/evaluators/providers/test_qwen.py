import pytest

from sea_eval.errors import InputError
from sea_eval.evaluators.answers import Status
from tests.evaluators.providers.error_outcomes import assert_error_outcome
from tests.helpers.dispatching import connect_emulator
from tests.helpers.emulators.server import Response
from tests.helpers.emulators.services import QwenEmulator


@pytest.mark.parametrize(
    ("status_code", "code", "message", "expected"),
    [
        (429, "Throttling.AllocationQuota", "Allocated quota exceeded", Status.OK),
        (429, "Throttling.BurstRate", "", Status.OK),
        (400, "DataInspectionFailed", "", Status.REFUSED),
        (400, "IPInfringementSuspect", "", Status.REFUSED),
        (400, "BadRequest.TooLarge", "", Status.FAILED),
        (429, "PrepaidBillOverdue", "", "quota"),
        (403, "AllocationQuota.FreeTierOnly", "", "quota"),
        (429, "Throttling.AllocationQuota", "Free allocated quota exceeded.", "quota"),
        (403, "AccessDenied.Unpurchased", "", "credentials"),
        (404, "ModelNotFound", "", "settings"),
    ],
)
def test_qwen_classifies_error_code(status_code, code, message, expected):
    response = Response(status_code, {"code": code, "message": message})
    assert_error_outcome(QwenEmulator, response, expected)


def test_qwen_retries_response_without_output():
    assert_error_outcome(QwenEmulator, Response(200, {"request_id": "r"}), Status.OK)


def test_qwen_rejects_sdk_mock_mode(monkeypatch):
    monkeypatch.setenv("DASHSCOPE_DEV_MOCK", "1")
    with (
        QwenEmulator() as service,
        pytest.raises(InputError, match="unset"),
        connect_emulator(service),
    ):
        pass
