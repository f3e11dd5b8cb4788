import pytest

from sea_eval.evaluators.answers import Status
from tests.evaluators.providers.error_outcomes import assert_error_outcome
from tests.helpers.dispatching import connect_emulator
from tests.helpers.emulators.server import Response
from tests.helpers.emulators.services import OpenAiEmulator


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (OpenAiEmulator().build_completion(None, "content_filter"), Status.REFUSED),
        (Response(200, {"choices": [{"message": {"refusal": "No."}}]}), Status.REFUSED),
        (Response(400, {"message": "error format of older vLLM", "code": 400}), Status.FAILED),
        (OpenAiEmulator().build_completion("<think>A red", "length"), Status.EMPTY),
    ],
)
def test_openai_classifies_error_response(response, expected):
    assert_error_outcome(OpenAiEmulator, response, expected)


def test_openai_sends_no_api_key_unless_configured():
    with OpenAiEmulator() as service:
        with connect_emulator(
            service, key=None, secrets={"OPENAI_API_KEY": service.key}
        ) as harness:
            harness.probe_target()
        assert service.log[0].fault == "credentials"
