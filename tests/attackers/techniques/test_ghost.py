import pytest
import timm
import torch
from torch import nn

from sea_eval.attackers.prepare import prepare_model
from sea_eval.attackers.techniques.ghost import analyze_structure
from sea_eval.errors import InputError
from tests.attackers.helpers import POOL, build_attack, create_batch
from tests.attackers.reference import assert_matches_reference


def compute_ghost_direction(state):
    def run_model(index, inputs):
        conv, norm, block, *head = POOL[index]
        features = norm(conv(inputs))
        if index % 2:
            skip_scale = 1 + 0.22 * state.draws.uniform("ghost", features[:, :, :1, :1])
            features = (skip_scale * features + block.branch(features)).tanh()
        else:
            # Fusion moves the normalization into the convolution, and so before the dropout.
            keep_mask = (state.draws.uniform("ghost", features) + 1) / 2 >= 0.1
            features = block(features * keep_mask / 0.9)
        return nn.Sequential(*head)(features)

    return state.compute_ensemble_gradient(run_model)


def test_ghost_matches_reference():
    settings = {"techniques": [{"name": "ghost", "dropout": 0.1}]}
    assert_matches_reference(settings, compute_ghost_direction)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "skip_count", "block_count"),
    [
        ("resnet50", 16, None),
        ("inception_resnet_v2", 40, None),
        ("vit_tiny_patch16_224", 24, None),
        ("swin_tiny_patch4_window7_224", 24, None),
        ("convnext_atto", 12, None),
        ("dpn68", 22, None),
        ("inception_v3", 0, 5 + 11),
        ("inception_v4", 0, 3 + 19),
        ("vgg11", 0, 8 + 1),
    ],
)
def test_ghost_finds_skip_connections_or_blocks(architecture, skip_count, block_count):
    images = create_batch(1, 224, 224)[0]
    model = timm.create_model(architecture).eval()
    prepared = prepare_model(model, images / 255, use_half=False)
    structure = analyze_structure(prepared, images / 255)
    assert prepared.is_optimized
    assert structure.skip_count == skip_count
    assert block_count in (None, len(structure.block_names))
    with_ghost = build_attack([model], steps=1, techniques=["ghost"])(images)
    assert not torch.equal(with_ghost, build_attack([model], steps=1)(images))


def test_ghost_rejects_model_without_skip_connections_or_convolutions():
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 20 * 24, 5))
    with pytest.raises(InputError, match="'ghost' found no skip connections or convolutions"):
        build_attack([model], techniques=["ghost"])(*create_batch())
