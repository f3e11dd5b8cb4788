import json
import pickle
import re
from dataclasses import asdict

import pytest
from pydantic import TypeAdapter

from sea_eval.attackers.losses import LOSSES
from sea_eval.attackers.recipes import RECIPES, resolve
from sea_eval.attackers.selections import SELECTIONS
from sea_eval.attackers.settings import AttackSettings, ResolvedSettings
from sea_eval.attackers.strategies import STRATEGIES
from sea_eval.attackers.techniques import TECHNIQUES
from sea_eval.errors import InputError


@pytest.mark.parametrize(("pool_size", "per_step"), [(1, 1), (2, 1), (5, 2), (20, 4), (40, 4)])
def test_default_per_step_depends_on_pool_size(pool_size, per_step):
    assert AttackSettings().resolve_for_pool(pool_size).per_step == per_step


def test_per_step_above_pool_size_is_rejected():
    with pytest.raises(InputError, match="per_step = 3"):
        AttackSettings(per_step=3).resolve_for_pool(2)


def test_resolved_settings_require_per_step_and_step_size():
    with pytest.raises(TypeError, match="'per_step' and 'step_size'"):
        ResolvedSettings()
    with pytest.raises(InputError, match="step_size must be a number"):
        ResolvedSettings(per_step=1, step_size=None)


def test_resolved_settings_keep_field_order_and_survive_pickling():
    resolved = AttackSettings().resolve_for_pool(4)
    assert isinstance(resolved, ResolvedSettings)
    assert list(asdict(resolved)) == list(asdict(AttackSettings()))
    assert pickle.loads(pickle.dumps(resolved)) == resolved != AttackSettings()


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        *[(name, {}) for name in RECIPES],
        *[("paper", {"techniques": [name]}) for name in TECHNIQUES],
        *[("paper", {"strategy": name}) for name in STRATEGIES],
        ("paper", {"epsilon": 0}),
    ],
)
def test_settings_round_trip_through_json(recipe, overrides):
    for settings in (resolve(recipe, overrides), resolve(recipe, overrides).resolve_for_pool(5)):
        restored = TypeAdapter(AttackSettings).validate_json(json.dumps(asdict(settings)))
        assert restored == settings
        assert hash(restored) == hash(settings)
    assert restored.resolve_for_pool(5) == restored


def test_techniques_are_sorted_and_include_defaults():
    settings = resolve("paper", {"techniques": [{"name": "ti", "size": 15}, "DI"]})
    assert settings.techniques == (
        {"name": "di", "probability": 0.5, "ratio": 1.1},
        {"name": "ti", "size": 15},
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"epsilom": 8}, "did you mean 'epsilon'"),
        ({"epsilon": 0.03}, "write epsilon = 8"),
        ({"epsilon": 256}, "epsilon must be 0 to 255"),
        ({"epsilon": 8.5}, "epsilon must be an integer"),
        ({"epsilon": "16/255"}, "epsilon must be a number"),
        ({"steps": True}, "steps must be a number"),
        ({"steps": 0}, "steps must be at least 1"),
        ({"per_step": 0}, "per_step must be at least 1"),
        ({"momentum": float("nan")}, "momentum must be a number"),
        ({"step_size": 2 / 255}, "step_size is in 8-bit levels"),
        ({"step_size": 0}, "step_size is in 8-bit levels"),
        ({"targeted": "yes"}, "targeted must be true or false"),
        ({"precision": "float16"}, "did you mean 'float32'"),
        ({"selection": "shufle"}, "did you mean 'shuffle'"),
        ({"selection": 3}, "selection must be a string"),
        ({"strategy": "svr"}, "did you mean 'svre'"),
        ({"strategy": ["svre"]}, "a strategy must be a name"),
        ({"loss": "logits"}, "did you mean 'logit'"),
        ({"techniques": "di"}, "such as ['di']"),
        ({"techniques": ["ifgsm"]}, "did you mean 'i-fgsm'"),
        ({"techniques": [{"size": 3}]}, "table with the key name"),
        ({"techniques": [{"name": "ti", "sise": 3}]}, "did you mean 'size'"),
        ({"techniques": [{"name": "ti", "size": 4}]}, "ti.size must be odd"),
        ({"techniques": [{"name": "di", "probability": 50}]}, "di.probability must be 0 to 1"),
        ({"techniques": [{"name": "ghost", "skip": -1}]}, "ghost.skip must be 0 to 1"),
        ({"techniques": ["di", "di"]}, "'di' twice"),
        ({"techniques": ["fgsm"], "steps": 5}, "techniques implies steps = 1"),
        ({"techniques": ["fgsm"], "steps": 10}, "steps = 1"),
        ({"techniques": ["i-fgsm"], "momentum": 1}, "momentum = 0"),
        ({"techniques": ["i-fgsm", "mi"]}, "'mi' requires momentum"),
        ({"techniques": ["ni"], "momentum": 0}, "'ni' requires momentum"),
        ({"techniques": ["vt"], "strategy": "svre"}, "strategy 'svre'"),
        ({"loss": "logit", "strategy": "probability"}, "loss 'logit' is undefined"),
        ({"loss": "python:math:pi"}, "must be a subclass of sea_eval.attackers.losses.Loss"),
    ],
)
def test_invalid_setting_raises_descriptive_error(overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        resolve("paper", overrides)


@pytest.mark.parametrize("registry", [SELECTIONS, STRATEGIES, TECHNIQUES, LOSSES])
def test_every_component_has_one_line_summary(registry):
    for component_class in registry.values():
        assert component_class.__doc__.endswith(".")
        assert "\n" not in component_class.__doc__
