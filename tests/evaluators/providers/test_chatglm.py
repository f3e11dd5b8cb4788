import sys

import pytest

from sea_eval.evaluators.answers import Status
from tests.evaluators.providers.error_outcomes import assert_error_outcome
from tests.helpers.audits import build_local_target, write_audit
from tests.helpers.emulators.server import Response
from tests.helpers.emulators.services import ChatGlmEmulator


@pytest.mark.parametrize(
    ("status_code", "code", "expected"),
    [
        *((429, code, Status.OK) for code in (1302, 1303, 1305)),
        (400, 1234, Status.OK),
        (400, 1301, Status.REFUSED),
        (400, 1214, Status.FAILED),
        *((429, code, "quota") for code in (1304, 1308, 1309)),
        (429, 1112, "credentials"),
        (400, 1211, "settings"),
    ],
)
def test_chatglm_classifies_error_code(status_code, code, expected):
    response = Response(status_code, {"error": {"code": str(code), "message": ""}})
    assert_error_outcome(ChatGlmEmulator, response, expected)


def test_chatglm_retries_response_without_choices():
    assert_error_outcome(ChatGlmEmulator, Response(200, {"choices": None}), Status.OK)


def test_chatglm_records_sensitive_completion_as_refused():
    response = ChatGlmEmulator().build_completion("a", "sensitive")
    assert_error_outcome(ChatGlmEmulator, response, Status.REFUSED)


@pytest.mark.parametrize("command", ["run", "check"])
def test_chatglm_without_sdk_exits_2_before_crafting(command, tmp_path, run_cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "zhipuai", None)
    with ChatGlmEmulator() as service:
        status, output = run_cli(
            command,
            write_audit(tmp_path, targets=[build_local_target(), service.build_target_config()]),
        )
    assert (status, output.count("\n")) == (2, 1), output
    assert 'pip install ".[chatglm]"' in output
    assert not (tmp_path / "runs").exists()
    assert not service.log


def test_list_and_offline_run_do_not_need_chatglm_sdk(tmp_path, run_cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "zhipuai", None)
    with ChatGlmEmulator() as service:
        audit_file = write_audit(
            tmp_path, targets=[build_local_target(), service.build_target_config()]
        )
        assert run_cli("run", audit_file, "--offline")[0] == 0
    assert run_cli("list")[0] == 0
