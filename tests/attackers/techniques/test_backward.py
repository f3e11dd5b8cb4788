import threading

import pytest
import torch
from torch import nn

from sea_eval.attackers.runtime.backward_rules import scale_branch_gradients
from tests.attackers.helpers import (
    POOL,
    ContiguousOnly,
    build_attack,
    build_classifier,
    create_batch,
    prepare_verified_model,
)
from tests.attackers.reference import assert_matches_reference


def compute_sgm_direction(state):
    def run_model(index, inputs):
        if not index % 2:
            return POOL[index](inputs)
        conv, norm, block, *head = POOL[index]
        features = norm(conv(inputs))
        branch = block.branch(features)
        return nn.Sequential(*head)((features + 0.8 * branch + 0.2 * branch.detach()).tanh())

    return state.compute_ensemble_gradient(run_model)


def test_sgm_matches_reference():
    assert_matches_reference({"techniques": ["sgm"]}, compute_sgm_direction)


def test_scale_branch_gradients_scales_shared_branch_once():
    inputs = torch.ones(1, 2, requires_grad=True)
    skip = inputs * 1
    branch = nn.functional.linear(skip, torch.eye(2))
    total = torch.cat([skip, branch]).sum() + torch.cat([skip, branch]).sum()
    scale_branch_gradients(total, 0.25)
    assert torch.autograd.grad(total, inputs)[0].tolist() == [[2.5, 2.5]]


@pytest.mark.parametrize("failure", ["channels-last", "deepcopy"])
def test_soft_relu_gives_same_pixels_when_optimization_fails(failure):
    optimizable = build_classifier(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
    model = nn.Sequential(optimizable).eval()
    if failure == "deepcopy":
        model.lock = threading.Lock()
    else:
        model.insert(0, ContiguousOnly())
    images = create_batch()[0]

    crafted = build_attack([model], techniques=["soft-relu"])(images)

    assert not prepare_verified_model(model).is_optimized
    assert prepare_verified_model(optimizable).is_optimized
    assert not torch.equal(crafted, build_attack([model])(images))
    assert torch.equal(crafted, build_attack([optimizable], techniques=["soft-relu"])(images))
    assert type(optimizable[2]) is nn.ReLU
