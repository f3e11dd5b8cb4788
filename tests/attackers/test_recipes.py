import pytest
import torch
from skimage import data

from sea_eval.attackers.attack import Attack
from sea_eval.attackers.recipes import resolve
from sea_eval.attackers.settings import AttackSettings
from sea_eval.errors import InputError
from sea_eval.pipeline.generation.worker import add_sign_noise
from sea_eval.zoo.models import load_model
from sea_eval.zoo.pools import POOLS
from tests.attackers.helpers import POOL, compute_linf_distance


def test_default_recipe_is_strong():
    assert Attack(POOL).settings == Attack(POOL, "strong").settings != Attack(POOL, "fast").settings


def test_paper_recipe_is_algorithm_1():
    settings = resolve("paper", {}).resolve_for_pool(20)
    assert settings == AttackSettings(4, "random", "mean", (), "ce", False, 16, 10, 1.6, 1.0)


@pytest.mark.parametrize(
    ("overrides", "steps", "step_size"),
    [
        ({"epsilon": 4}, 10, 2),
        ({"step_size": 3, "techniques": ["ti"]}, 10, 3),
        ({"steps": 1}, 1, 16),
        ({"techniques": ["fgsm"]}, 1, 16),
    ],
)
def test_resolve_scales_step_size_with_epsilon(overrides, steps, step_size):
    settings = resolve("fast", overrides)
    assert (settings.steps, settings.step_size) == (steps, step_size)
    assert resolve("strong", overrides).step_size == step_size


def test_resolve_rejects_ineffective_step_size():
    with pytest.raises(InputError, match="step_size = 2 has no effect in recipe 'strong'"):
        resolve("strong", {"step_size": 2})


def test_resolve_requires_per_step_with_strategy():
    with pytest.raises(InputError, match="set per_step, or recipe"):
        resolve("strong", {"strategy": "adaea"})
    assert resolve("strong", {"strategy": "adaea", "per_step": 2}).per_step == 2


def test_resolve_rejects_unknown_recipe():
    with pytest.raises(InputError, match="did you mean 'targeted'"):
        resolve("target", {})


def stack_images(arrays):
    return torch.stack([torch.from_numpy(array) for array in arrays]).permute(0, 3, 1, 2)


@pytest.mark.parametrize("precision", ["auto", "float32"])
def test_fast_recipe_transfers_where_noise_does_not(precision):
    photographs = [data.chelsea()[40:264, 100:324], data.coffee()[50:274, 180:404]]
    images = stack_images(photographs)
    noise_images = stack_images(add_sign_noise(photograph, 8, 0) for photograph in photographs)
    pool = [load_model(name) for name in POOLS["small"]]
    settings = resolve("fast", {"epsilon": 8, "precision": precision})
    crafted = Attack(pool, settings, device="cpu")(images)
    target = load_model("timm:resnet50.a1_in1k")
    clean_classes, noise_classes, attacked_classes = (
        target(batch / 255).argmax(1) for batch in (images, noise_images, crafted)
    )
    assert compute_linf_distance(crafted, images) == 8
    assert (noise_classes == clean_classes).all()
    assert (attacked_classes != clean_classes).all()
