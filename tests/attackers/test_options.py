"""User-defined components, loaded by `python:module:name`."""

from pathlib import Path

import pytest
import torch

from sea_eval import plugins
from sea_eval.attackers.settings import AttackSettings
from sea_eval.errors import InputError
from tests.attackers.helpers import build_attack, create_batch

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"

PLUGIN_SOURCE = """
from dataclasses import dataclass

from sea_eval.attackers.losses import Logit, Loss
from sea_eval.attackers.selections import Selection
from sea_eval.attackers.strategies import Strategy
from sea_eval.attackers.techniques import Technique

class FirstModels(Selection):
    def schedule(self, pool, per_step, rng, group):
        while True:
            yield list(range(per_step))

class DuplicateIndices(Selection):
    def schedule(self, pool, per_step, rng, group):
        yield [0] * per_step

class GradientSum(Strategy):
    def direction(self, run):
        return sum(self.compute_model_gradient(run, index, run.images) for index in run.models)

class DoubledLogit(Loss):
    def __call__(self, logits, classes):
        return 2 * Logit()(logits, classes)

@dataclass
class ChannelMean(Technique):
    def smooth(self, run, gradient):
        return gradient.mean(1, keepdim=True)

@dataclass
class RequiredSetting(Technique):
    level: int
    sizes: tuple = (1, 2)
"""


@pytest.fixture
def plugin_module(tmp_path):
    (tmp_path / "components.py").write_text(PLUGIN_SOURCE, encoding="utf-8")
    plugins.set_search_directory(tmp_path)


def test_custom_technique_may_return_single_channel_gradient(plugin_module):
    images = create_batch()[0].clamp(16, 239)
    perturbation = build_attack(techniques=["python:components:ChannelMean"])(images).int() - images
    assert perturbation.any()
    assert (perturbation == perturbation[:, :1]).all()


def test_custom_selection_strategy_and_loss_match_built_in_equivalents(plugin_module):
    custom = build_attack(
        per_step=2,
        selection="python:components:FirstModels",
        strategy="python:components:GradientSum",
        loss="python:components:DoubledLogit",
    )
    built_in = build_attack(custom.surrogates[:2], per_step=2, strategy="loss", loss="logit")
    assert torch.equal(custom(*create_batch()), built_in(*create_batch()))
    assert (custom.settings.selection, custom.settings.strategy["name"], custom.settings.loss) == (
        "python:components:FirstModels",
        "python:components:GradientSum",
        "python:components:DoubledLogit",
    )


def test_custom_selection_with_duplicate_indices_is_rejected(plugin_module):
    with pytest.raises(InputError, match="DuplicateIndices' must yield 2 distinct"):
        build_attack(selection="python:components:DuplicateIndices")(*create_batch())


def test_custom_technique_settings_are_validated_and_serialized(plugin_module):
    name = "python:components:RequiredSetting"
    with pytest.raises(InputError, match="requires the setting level"):
        AttackSettings(techniques=[name])
    settings = AttackSettings(techniques=[{"name": name, "level": 3}])
    assert settings.techniques == ({"name": name, "level": 3, "sizes": [1, 2]},)


def test_wrong_base_class_error_names_public_import_path():
    with pytest.raises(InputError, match=r"subclass of sea_eval\.attackers\.techniques\.Technique"):
        AttackSettings(techniques=["python:math:pi"])


def test_example_technique_mirrors_images():
    plugins.set_search_directory(EXAMPLES_DIRECTORY)
    images, labels = create_batch()

    def craft_with_mirror(probability):
        technique = {"name": "python:own_technique:Mirror", "probability": probability}
        return build_attack(techniques=[technique])(images, labels)

    assert torch.equal(craft_with_mirror(0), build_attack()(images, labels))
    assert torch.equal(craft_with_mirror(1), build_attack()(images.flip(3), labels).flip(3))
