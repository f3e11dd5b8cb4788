import pytest
from pydantic import ValidationError

from sea_eval.attackers.settings import AttackSettings
from sea_eval.pipeline.config.attack import AttackConfig


def test_settings_are_resolved_and_overrides_stay_raw():
    attack = AttackConfig.model_validate({"recipe": "paper", "epsilon": 8})
    assert attack.overrides == {"epsilon": 8}
    assert attack.settings == AttackSettings(epsilon=8).resolve_for_pool(len(attack.surrogates))
    assert "settings" not in attack.model_dump()


def test_replace_settings_returns_resolved_copy():
    attack = AttackConfig.model_validate({"recipe": "paper"})
    copy = attack.replace_settings(AttackSettings(steps=3))
    assert (attack.settings.steps, copy.settings.steps) == (10, 3)
    assert copy.settings.per_step == attack.settings.per_step
    assert copy.model_dump() == attack.model_dump()


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"settings": {}}, "unknown key 'settings'"),
        ({"overrides": {}}, "unknown key 'overrides'"),
        ({"recipe": 3}, "unknown recipe '3'"),
        ({"images": "crafted", "steps": 3}, "'steps' does not apply when images is set"),
        ({"target_class": "cat"}, "target_class = 'cat' requires a targeted attack"),
    ],
)
def test_attack_config_rejects_invalid_entry(entry, message):
    with pytest.raises(ValidationError, match=message):
        AttackConfig.model_validate(entry)
