from unittest import mock

import pytest
import timm
import torch

from sea_eval.attackers.attack import Attack
from sea_eval.attackers.prepare import prepare_model
from sea_eval.attackers.settings import AttackSettings
from sea_eval.pipeline.studies.paper_targets import PAPER_TARGETS
from sea_eval.zoo import models
from sea_eval.zoo.models import build_classifier, describe_missing_files, load_model
from sea_eval.zoo.pools import DEFAULT_POOL, POOLS
from sea_eval.zoo.sources.timm import describe_timm_network
from sea_eval.zoo.spec import ModelSpec
from tests.zoo import published

POOL_MEMBERS = sorted({name for pool in POOLS.values() for name in pool})


def test_pools_have_expected_sizes_without_duplicates():
    sizes = {name: len(set(pool)) for name, pool in POOLS.items()}
    families = dict.fromkeys(["resnet", "vgg", "densenet", "dpn", "diverse"], 4)
    assert sizes == {
        DEFAULT_POOL: 5,
        **{f"paper{size}": size for size in (4, 18, 20, 40)},
        **families,
    }
    assert all(len(pool) == sizes[name] for name, pool in POOLS.items())
    assert POOLS["paper40"][:20] == POOLS["paper20"]


def test_every_model_has_tagged_weights_or_reports_missing_file():
    for name in [*POOL_MEMBERS, *(target["model"] for target in PAPER_TARGETS.values())]:
        assert bool(describe_missing_files(name)) == name.startswith("folder:")
        if name.startswith("timm:"):
            config = timm.get_pretrained_cfg(name.removeprefix("timm:"))
            assert (config.num_classes, bool(config.has_weights)) == (1000, True), name


def test_paper40_excludes_targets_of_main_table():
    headings = ["IncV4", "Res152", "ViT-B", "Swin-B", "ATens4", "ATens", "HGD", "RS"]
    assert not {PAPER_TARGETS[heading]["model"] for heading in headings} & set(POOLS["paper40"])


@pytest.mark.slow
@pytest.mark.parametrize("name", POOL_MEMBERS)
@mock.patch.dict(models._model_cache, clear=True)  # releases each model after its test
def test_every_pool_architecture_has_gradient_when_optimized(name, tmp_path):
    spec = ModelSpec(name, folder=tmp_path)
    if spec.scheme == "folder":
        getattr(published, f"write_{spec.location}")(tmp_path)
        model = load_model(spec)
    else:
        network = published.calibrate_batch_norm(
            timm.create_model(spec.location, pretrained=False), 128
        )
        model = build_classifier(spec, describe_timm_network(network))
    image = torch.randint(20, 236, (1, 3, 64, 64), dtype=torch.uint8)
    # The attack raises on a gradient that is not finite, and a zero gradient would change no pixel.
    adversarial = Attack([model], AttackSettings(steps=1), device="cpu")(image, [0])
    assert (adversarial != image).float().mean() > 0.9
    assert prepare_model(model, image / 255, use_half=False).is_optimized
