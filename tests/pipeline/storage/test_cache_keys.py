"""Keys after an upgrade adds a setting. tests/contracts has the golden values of format 1."""

from dataclasses import asdict, dataclass, fields

import pytest

from sea_eval import AttackSettings, load_audit, load_model
from sea_eval.attackers.strategies import STRATEGIES
from sea_eval.attackers.techniques import TECHNIQUES
from sea_eval.evaluators.model_settings import ModelSettings
from sea_eval.pipeline.storage import cache_keys
from tests.helpers.audits import SURROGATES, build_attack_section, build_local_target, write_audit


def build_keys(audit):
    """Return the audit's identity and the key of its first arm."""
    pool = [load_model(surrogate.build_spec()) for surrogate in audit.attacks[0].surrogates]
    arm_key = cache_keys.build_attack_arm_key(audit.attacks[0], pool)
    return cache_keys.build_identity(audit, [], []), arm_key


def build_file_keys(directory, **overrides):
    return build_keys(load_audit(write_audit(directory, images=1, **overrides)))


def assert_all_differ(keys, other_keys):
    assert all(key != other_key for key, other_key in zip(keys, other_keys, strict=True))


def test_later_attack_field_is_hashed_only_when_changed(tmp_path, monkeypatch):
    @dataclass(frozen=True)
    class UpgradedSettings(AttackSettings):
        restarts: int = 1
        compile: bool = False

    def build_upgraded_keys(**values):
        settings = UpgradedSettings(**asdict(audit.attacks[0].settings) | values)
        attacks = (audit.attacks[0].model_copy(update={"settings": settings}),)
        return build_keys(audit.model_copy(update={"attacks": attacks}))

    audit = load_audit(write_audit(tmp_path, images=1))
    expected = build_keys(audit)
    monkeypatch.setattr(cache_keys, "AttackSettings", UpgradedSettings)
    assert build_upgraded_keys() == expected
    assert build_upgraded_keys(compile=True) == expected
    assert_all_differ(build_upgraded_keys(restarts=2), expected)


@pytest.mark.parametrize(("registry", "name"), [(TECHNIQUES, "di"), (STRATEGIES, "svre")])
def test_later_component_field_is_hashed_only_when_changed(tmp_path, monkeypatch, registry, name):
    @dataclass
    class UpgradedComponent(registry[name]):
        gain: float = 1

    def build_component_keys(**values):
        entry = {"name": name} | values
        overrides = {"techniques": [entry]} if registry is TECHNIQUES else {"strategy": entry}
        return build_file_keys(tmp_path, attacks=[build_attack_section(**overrides)])

    expected = build_component_keys()
    monkeypatch.setitem(registry, name, UpgradedComponent)
    assert build_component_keys() == build_component_keys(gain=1.0) == expected
    assert_all_differ(build_component_keys(gain=2.0), expected)


def test_later_model_field_is_hashed_only_when_changed(tmp_path, monkeypatch):
    """Treat `model_folder` as a later field. It does not affect these models' fingerprints."""
    _, format_1_arm_key = build_file_keys(tmp_path)
    format_1_fields = cache_keys.FORMAT_1_MODEL_FIELDS - {"model_folder"}
    monkeypatch.setattr(cache_keys, "FORMAT_1_MODEL_FIELDS", format_1_fields)
    identity, arm_key = build_file_keys(tmp_path)
    assert ("model_folder" in str(identity), arm_key) == (False, format_1_arm_key)
    surrogates = [surrogate | {"model_folder": "photos"} for surrogate in SURROGATES]
    changed_keys = build_file_keys(tmp_path, attacks=[build_attack_section(surrogates=surrogates)])
    assert_all_differ(changed_keys, (identity, arm_key))
    assert (
        build_file_keys(tmp_path, targets=[build_local_target(model_folder="photos")])[0]
        != identity
    )


def test_format_1_fields_cover_every_component_and_still_exist():
    components = TECHNIQUES | STRATEGIES
    assert cache_keys.FORMAT_1_COMPONENT_FIELDS.keys() == components.keys()
    for name, field_names in cache_keys.FORMAT_1_COMPONENT_FIELDS.items():
        assert set(field_names) <= {field.name for field in fields(components[name])}
    assert cache_keys.FORMAT_1_ATTACK_FIELDS.issubset(asdict(AttackSettings()))
    assert cache_keys.FORMAT_1_MODEL_FIELDS.issubset(ModelSettings.model_fields)


def test_cell_key_hashes_unmasked_target_settings_as_format_1_did(tmp_path):
    target = {
        "name": "shop",
        "kind": "http",
        "endpoint": "http://127.0.0.1:9/shop/tag",
        "labels": "label",
    }
    audit = load_audit(write_audit(tmp_path, targets=[target]))
    identity = cache_keys.build_identity(audit, [], [])
    assert identity["targets"]["shop"]["endpoint"] == target["endpoint"]
