"""Settings of hosted targets. These tests construct adapters and never connect them."""

import pytest
from pydantic import ValidationError

from sea_eval.errors import InputError
from sea_eval.evaluators.secrets import Secrets
from tests.helpers.dispatching import create_adapter

HTTP = {"name": "t", "kind": "http", "endpoint": "https://example.invalid/x", "labels": "label"}
QWEN = {"name": "t", "kind": "qwen"}


@pytest.mark.parametrize(
    ("target_config", "message"),
    [
        (HTTP | {"endpoint": "https://me:planted@example.invalid"}, "credentials"),
        (HTTP | {"endpoint": "https://example.invalid?api_key=planted"}, "credentials"),
        (HTTP | {"endpoint": "${URL}planted"}, "a URL such as"),
        (HTTP | {"endpoint": "localhost:8000"}, "a URL such as"),
        (HTTP | {"endpoint": "http://127.0.0.1:port"}, "a URL such as"),
        (HTTP | {"endpoint": "http://127.0.0.1/a\x01"}, "a URL such as"),
        (HTTP | {"headers": {"X-Api-Key": "planted"}}, "secrets.toml"),
        (HTTP | {"headers": {"X-Api-Key-Id": "planted"}}, "secrets.toml"),
        (QWEN | {"extra": {"a": {"api_key": "planted"}}}, "secrets.toml"),
        (QWEN | {"extra": {"api_key": "${KEY}"}}, "cannot refer to a secret"),
        (HTTP | {"labels": "a[["}, "JMESPath"),
        (HTTP | {"field": "file"}, "needs body"),
        (HTTP | {"body": "json", "template": {"a": 1}}, "template"),
        (HTTP | {"requests_per_second": 0}, "greater than 0"),
        ({"name": "t", "kind": "openai", "key": "sk-planted"}, "name of a secret"),
        ({"name": "t", "kind": "chatglm", "model": "glm-4v-flash"}, "glm-4.6v-flash"),
    ],
)
def test_invalid_settings_are_rejected_without_quoting_secrets(target_config, message):
    with pytest.raises(ValidationError, match=message) as raised:
        create_adapter(target_config)
    assert "planted" not in str(raised.value)


@pytest.mark.parametrize(
    ("target_config", "host", "is_paid"),
    [
        ({"kind": "google"}, "vision.googleapis.com", True),
        ({"kind": "baidu"}, "aip.baidubce.com", True),
        ({"kind": "qwen"}, "dashscope.aliyuncs.com", True),
        ({"kind": "chatglm"}, "open.bigmodel.cn", True),
        ({"kind": "openai", "model": "m", "endpoint": "http://[::1]:80/v1"}, "[::1]:80", False),
        ({"kind": "openai", "model": "m", "endpoint": "https://a.invalid"}, "a.invalid", True),
        (HTTP, "example.invalid", False),
        (HTTP | {"price_per_1000": 2}, "example.invalid", True),
    ],
)
def test_host_and_billing_are_known_before_connecting(target_config, host, is_paid):
    adapter = create_adapter({"name": "t"} | target_config)
    assert (adapter.host, adapter.is_paid) == (host, is_paid)
    serialized = adapter.settings.model_dump(mode="json")
    assert create_adapter(serialized).settings == adapter.settings


@pytest.mark.parametrize(
    ("endpoint", "value", "expected"),
    [
        ("https://a.invalid/${PART}/x", "planted/a#b?", "https://a.invalid/planted/a%23b%3F/x"),
        ("https://a.invalid?key=${PART}", "planted+&", "https://a.invalid?key=planted%2B%26"),
        ("https://${PART}/x", "planted.invalid:81", "https://planted.invalid:81/x"),
        ("${PART}/x", "https://a.invalid/planted", "https://a.invalid/planted/x"),
    ],
)
def test_resolve_settings_expands_endpoint_but_not_host(endpoint, value, expected):
    adapter = create_adapter(HTTP | {"endpoint": endpoint})
    host = adapter.host
    adapter.resolve_settings(Secrets({"PART": value}))
    assert (adapter.settings.endpoint, adapter.host) == (expected, host)
    assert host


@pytest.mark.parametrize(
    ("secrets", "message"), [({}, "PART is missing"), ({"PART": "planted"}, "a URL such as")]
)
def test_resolve_settings_rejects_missing_or_invalid_endpoint_secret(secrets, message):
    with pytest.raises(InputError, match=message) as raised:
        create_adapter(HTTP | {"endpoint": "${PART}"}).resolve_settings(Secrets(secrets))
    assert "planted" not in str(raised.value)
