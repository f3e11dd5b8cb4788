import pytest

from sea_eval.evaluators.masking import mask_identity, mask_settings
from tests.helpers.dispatching import connect_emulator, get_response_labels
from tests.helpers.emulators.server import Response
from tests.helpers.emulators.services import HttpEmulator

HTTP = {"name": "t", "kind": "http", "endpoint": "https://example.invalid"}


@pytest.mark.parametrize("mask_section", [mask_settings, mask_identity])
@pytest.mark.parametrize(
    "section",
    [
        HTTP | {"endpoint": "https://example.invalid/v1/7654321/predict"},
        HTTP | {"endpoint": "https://example.invalid?7654321"},
        HTTP | {"endpoint": "${URL}/a#7654321"},
        HTTP | {"headers": {"X-Session": "${USER}:7654321"}},
        HTTP | {"params": {"pwd": "7654321"}},
        HTTP | {"template": {"login": [{"pin": 7654321}]}},
        HTTP | {"extra": {"user": "7654321"}},
        {"kind": "python:module:Custom", "licence": "7654321"},
    ],
)
def test_masking_removes_unlisted_values_and_is_idempotent(mask_section, section):
    masked = mask_section(section)
    assert "7654321" not in str(masked)
    assert mask_section(masked) == masked


@pytest.mark.parametrize(
    "section",
    [
        HTTP | {"endpoint": "https://example.invalid:81/v1/${KEY}/predict", "labels": "a.b"},
        HTTP | {"headers": {"Authorization": "Bearer ${KEY}"}, "template": {"file": "{image}"}},
        HTTP | {"model": "llava", "extra": {"temperature": 0.5, "stream": False, "stop": None}},
        {"kind": "local", "weights": "model.pt"},
    ],
)
def test_masking_keeps_listed_values(section):
    assert mask_settings(section) == mask_identity(section) == section


def test_label_that_settings_list_is_not_redacted():
    labels = ["scratch", "scratch_type_number_2"]
    settings = {"params": {"class": labels[0]}, "template": {"file": "{image}", "names": labels}}
    with (
        HttpEmulator(script=[Response(200, labels)]) as service,
        connect_emulator(service, labels="@", body="json", **settings) as harness,
    ):
        assert get_response_labels(harness.probe_target()) == labels
