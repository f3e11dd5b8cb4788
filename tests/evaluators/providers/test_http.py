import pytest

from sea_eval.evaluators.answers import Status
from tests.helpers.dispatching import connect_emulator, create_adapter, get_response_labels
from tests.helpers.emulators.server import Response
from tests.helpers.emulators.services import HttpEmulator


@pytest.mark.parametrize(
    ("overrides", "expected_prefix"),
    [
        ({"body": "multipart", "field": "file"}, "'file'"),
        ({"body": "json"}, "{'image': 'iVBOR"),
        ({"body": "json", "template": {"in": [{"b64": "{image}"}]}}, "{'in': [{'b64': 'iVBOR"),
        ({"headers": {}, "params": {"key": "${HTTP_TEST_TOKEN}"}}, "None"),
    ],
)
def test_http_sends_configured_body_format(overrides, expected_prefix):
    with HttpEmulator() as service, connect_emulator(service, **overrides) as harness:
        assert get_response_labels(harness.probe_target())[0] == "red"
    assert repr(service.log[0].body).startswith(expected_prefix)


@pytest.mark.parametrize(
    ("selected", "expected_labels"),
    [
        ("cat", ["cat"]),
        (0, ["cat"]),
        ([1, 7], ["dog", "7"]),
        (False, ["false"]),
        ([{"label": "cat", "score": 0.1}, {"label": "dog", "score": 0.9}], ["dog", "cat"]),
        *((invalid, []) for invalid in (None, "", [None], [0.1, 0.9], {"cat": 1}, [["cat"]])),
    ],
)
def test_http_parses_only_valid_labels(selected, expected_labels):
    with (
        HttpEmulator(script=[Response(200, {"out": selected})]) as service,
        connect_emulator(service, labels="out", classes=["cat", "dog"]) as harness,
    ):
        response = harness.probe_target()
    assert get_response_labels(response) == expected_labels
    assert (response.status is Status.OK) == bool(expected_labels)
    assert harness.target_info.classes.names == ("cat", "dog")


def test_http_stops_and_quotes_response_if_expression_never_matches():
    with HttpEmulator() as service, connect_emulator(service, labels="results[*].name") as harness:
        harness.send_queries(30)
    assert "`labels` matches no label" in harness.stop_reason
    assert '"predictions"' in harness.stop_reason


@pytest.mark.parametrize("labels", ["predictions[*].label", "max_by(predictions, &score).label"])
def test_http_retries_mismatch_once_expression_has_matched(labels):
    script = [Response(200, {"errors": ["overloaded"]}), None, Response(200, {"status": "busy"})]
    with (
        HttpEmulator(script=script) as service,
        connect_emulator(service, labels=labels) as harness,
    ):
        assert harness.probe_target().status is Status.OK
        assert harness.send_queries(harness.create_queries(1, start=1))[1].status is Status.OK


def test_http_stops_immediately_on_unknown_jmespath_function():
    labels = "maxby(predictions, &score)"
    with HttpEmulator() as service, connect_emulator(service, labels=labels) as harness:
        harness.probe_target(5)
    assert (
        "`labels` cannot be evaluated" in harness.stop_reason,
        service.received_image_count,
    ) == (
        True,
        1,
    )


def test_http_reads_classes_from_file(tmp_path):
    (tmp_path / "classes.txt").write_text("cat\ndog\n", "utf-8")
    adapter = create_adapter(
        HttpEmulator().build_target_config(
            classes=str(tmp_path / "classes.txt"), endpoint="http://127.0.0.1"
        )
    )
    assert adapter.settings.classes == ("cat", "dog")
