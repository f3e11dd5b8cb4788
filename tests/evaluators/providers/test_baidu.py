import pytest

from sea_eval.errors import InputError
from sea_eval.evaluators.answers import Status
from tests.evaluators.providers.error_outcomes import assert_error_outcome
from tests.helpers.dispatching import connect_emulator, get_response_labels
from tests.helpers.emulators.server import Response
from tests.helpers.emulators.services import BaiduEmulator


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        *((code, Status.OK) for code in (1, 2, 4, 18, 110, 111, 216401, 282000)),
        *((code, Status.FAILED) for code in (216200, 216201, 216202)),
        (19, "quota"),
        *((code, "credentials") for code in (6, 14, 100)),
        (216100, "settings"),
    ],
)
def test_baidu_classifies_error_code(code, expected):
    assert_error_outcome(
        BaiduEmulator, Response(200, {"error_code": code, "error_msg": ""}), expected
    )


def test_baidu_retries_response_without_result():
    assert_error_outcome(BaiduEmulator, Response(200, {}), Status.OK)


def test_baidu_keeps_token_authentication_after_failed_token_request():
    failures = [
        Response(500, {"error": "server_error"}),
        Response(200, {}),
        Response(502, b"<html>"),
    ]
    with BaiduEmulator(token_script=failures) as service, connect_emulator(service) as harness:
        assert get_response_labels(harness.probe_target())[0] == "红色"
    assert [entry.fault for entry in service.log] == [None]


def test_baidu_renews_expired_token_once_for_all_threads():
    with BaiduEmulator(script=[None, "expired"], latency=0.05) as service:
        with connect_emulator(service) as harness:
            harness.probe_target()
            responses = harness.send_queries(harness.create_queries(12, start=1))
        assert [response.status for response in responses.values()] == [Status.OK] * 13
        assert len(service.tokens) == 2


def test_baidu_stops_after_consecutive_token_rejections():
    with BaiduEmulator(script=["stale"] * 50) as service, connect_emulator(service) as harness:
        harness.probe_target()
    assert "refused the credentials" in harness.stop_reason
    assert service.received_image_count == 4


def test_baidu_rejects_sdk_without_patched_attribute(monkeypatch):
    monkeypatch.delattr("aip.AipImageClassify._AipImageClassify__advancedGeneralUrl")
    with (
        BaiduEmulator() as service,
        pytest.raises(InputError, match="has no attribute"),
        connect_emulator(service),
    ):
        pass
