from dataclasses import replace

import pytest

from sea_eval.pipeline.storage.manifest import TargetRecord, resolve_target_state

WAITING_TARGET = TargetRecord("shop", "http", "class", (None,), False, None, None)


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ({}, ("waiting", "", True)),
        ({"is_complete": True}, ("finished", "", False)),
        ({"is_conclusive": True}, ("finished", "", False)),
        ({"stop_reason": "quota"}, ("stopped", "quota", True)),
        ({"stop_reason": "quota", "is_conclusive": True}, ("stopped", "quota", True)),
        ({"stop_reason": "quota", "is_complete": True}, ("finished", "", False)),
    ],
)
def test_resolve_target_state_from_waiting(inputs, expected):
    target = resolve_target_state(WAITING_TARGET, **inputs)
    assert (target.state, target.reason, target.is_resumable) == expected


@pytest.mark.parametrize("state", ["skipped", "stopped", "finished"])
def test_resolve_target_state_keeps_other_states(state):
    target = replace(WAITING_TARGET, state=state, reason="previous attempt")
    assert resolve_target_state(target, is_complete=True, is_conclusive=True) == target
