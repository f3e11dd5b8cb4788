import json

import pytest

from sea_eval.errors import InputError
from sea_eval.evaluators.answers import Query, Status
from sea_eval.evaluators.redaction import redact_secrets
from tests.evaluators.providers.error_outcomes import assert_error_outcome
from tests.helpers.dispatching import connect_emulator, get_response_labels
from tests.helpers.emulators.server import Response
from tests.helpers.emulators.services import GoogleEmulator


def build_image_error(code):
    return Response(200, {"responses": [{"error": {"code": code}}]})


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        *((build_image_error(code), Status.OK) for code in (3, 4, 8, 13, 14)),
        (Response(200, {}), Status.OK),
        (build_image_error(7), "credentials"),
        (Response(401, {"error": {"code": 401}}), "credentials"),
    ],
)
def test_google_classifies_error_response(response, expected):
    assert_error_outcome(GoogleEmulator, response, expected)


def test_google_batches_16_images_and_retries_invalid_image_individually():
    with GoogleEmulator() as service, connect_emulator(service, concurrency=1) as harness:
        harness.send_queries([Query(99, "clean", b"invalid"), *harness.create_queries(19)])
    assert sorted(len(entry.images) for entry in service.log) == [1, 4, 16]


def test_google_splits_batch_at_byte_limit():
    with GoogleEmulator() as service, connect_emulator(service) as harness:
        [query] = harness.create_queries(1, size=500)
        harness.send_queries([query] * 11)
    batches = sorted((len(entry.images), entry.fault) for entry in service.log)
    assert batches == [(2, None), (9, None)]


def test_google_breaks_score_ties_by_label_id():
    labels = [("b", 0.5), ("c", 0.9), ("a", 0.5)]
    annotations = [{"mid": name, "description": name, "score": score} for name, score in labels]
    response = Response(200, {"responses": [{"labelAnnotations": annotations}]})
    with GoogleEmulator(script=[response]) as service, connect_emulator(service) as harness:
        assert [label.id for label in harness.probe_target().labels] == ["c", "a", "b"]


def test_google_accepts_service_account_and_redacts_token(private_key_pem, tmp_path):
    path = tmp_path / "account.json"
    with GoogleEmulator() as service:
        account = {
            "type": "service_account",
            "client_email": "audit@example.invalid",
            "private_key": private_key_pem.decode(),
            "token_uri": f"{service.endpoint}/token",
        }
        path.write_text(json.dumps(account), "utf-8")
        with connect_emulator(
            service, secrets={"GOOGLE_APPLICATION_CREDENTIALS": str(path)}
        ) as harness:
            assert get_response_labels(harness.probe_target())[0] == "red"
    assert redact_secrets(service.bearer) == "[redacted]"


def test_google_error_omits_credentials_supplied_as_path():
    secrets = {"GOOGLE_APPLICATION_CREDENTIALS": json.dumps({"private_key": "planted" * 300})}
    with (
        GoogleEmulator() as service,
        pytest.raises(InputError, match="must be the path") as raised,
        connect_emulator(service, secrets=secrets),
    ):
        pass
    assert "planted" not in str(raised.value)
    assert raised.value.__context__ is None
