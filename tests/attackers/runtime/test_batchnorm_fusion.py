import copy

import pytest
import torch
from torch import nn

from sea_eval.attackers.runtime.frozen_layers import FrozenBatchNorm
from tests.attackers.helpers import build_classifier, count_layers, prepare_verified_model


class UnfusableBlock(nn.Module):
    def __init__(self, variant):
        super().__init__()
        self.variant, self.conv, self.norm = variant, nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)

    def forward(self, images):
        features = self.conv(images)
        if self.variant == "two consumers":
            return self.norm(features) * features
        if self.variant == "two calls":
            return self.conv(self.norm(features))
        if self.variant == "modified in place":
            return self.norm(features.relu_())
        return self.norm(features) * features.detach()  # a consumer outside the autograd graph


@pytest.mark.parametrize("variant", ["two consumers", "two calls", "modified in place"])
def test_unfusable_batch_norm_remains_separate(variant):
    prepared = prepare_verified_model(build_classifier(UnfusableBlock(variant), width=3))
    assert count_layers(prepared, FrozenBatchNorm) == 1


def test_incorrect_fusion_falls_back_to_reference():
    model = build_classifier(UnfusableBlock("detached consumer"), width=3)
    assert not prepare_verified_model(model).is_optimized


def test_weights_larger_than_output_are_shared_with_original_model():
    large_conv = nn.Conv2d(32, 32, 3, stride=8)
    model = build_classifier(nn.Conv2d(3, 32, 1), large_conv, nn.BatchNorm2d(32), width=32)
    expected = copy.deepcopy(model.state_dict())
    prepared = prepare_verified_model(model)
    assert prepared.is_optimized
    assert prepared.module[1].weight.data_ptr() == large_conv.weight.data_ptr()
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0, check_stride=True)
