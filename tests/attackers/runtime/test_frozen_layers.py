import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from sea_eval.attackers.prepare import prepare_model
from sea_eval.attackers.runtime.frozen_layers import FrozenBatchNorm, FrozenConv, PackedReLU
from tests.attackers.helpers import (
    build_classifier,
    count_layers,
    create_inputs,
    prepare_verified_model,
)

INPUTS = create_inputs()


@pytest.mark.parametrize("shape", [(20, 24), (13, 7), (1, 1), (70, 66)])
def test_frozen_conv_with_many_channels_is_exact_at_any_size(shape):
    layers = nn.Conv2d(3, 64, 1), nn.Conv2d(64, 72, 3, padding=1), nn.BatchNorm2d(72)
    prepared = prepare_verified_model(build_classifier(*layers, width=72), create_inputs(3, *shape))
    assert count_layers(prepared, FrozenConv) == 2


@pytest.mark.parametrize("shape", [(20, 24), (13, 7)])
@pytest.mark.parametrize(
    "geometry",
    [
        {"kernel_size": 7, "stride": 2, "padding": 3},
        {"kernel_size": 3, "stride": 2, "dilation": 2, "groups": 3},
        {"kernel_size": 3, "stride": 2, "padding": 1},
        {"kernel_size": (1, 3), "padding": "same"},
        {"kernel_size": 3, "padding": 1, "padding_mode": "reflect"},
    ],
)
def test_fused_conv_is_exact_for_any_geometry(geometry, shape):
    model = build_classifier(nn.Conv2d(3, 6, **geometry), nn.BatchNorm2d(6), nn.ReLU(True), width=6)
    prepared = prepare_verified_model(model, create_inputs(2, *shape))
    assert prepared.is_optimized
    assert count_layers(prepared, nn.BatchNorm2d | FrozenBatchNorm) == 0


@pytest.mark.parametrize("shape", [(20, 24), (13, 7)])
@pytest.mark.parametrize(("kernel_size", "padding"), [(3, 1), (5, 2), (3, 0)])
@pytest.mark.parametrize("stride", [1, 2])
def test_depthwise_frozen_conv_is_exact(stride, kernel_size, padding, shape):
    depthwise_conv = nn.Conv2d(4, 4, kernel_size, stride, padding, groups=4)
    model = build_classifier(nn.Conv2d(3, 4, 1), depthwise_conv)
    assert prepare_verified_model(model, create_inputs(2, *shape)).is_optimized


def test_conv_and_relu_save_one_bit_per_activation():
    model = build_classifier(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.Conv2d(4, 4, 1), nn.ReLU())[:4]
    model.register_forward_hook(lambda _, __, features: features.sum((2, 3)))
    prepared, saved_bytes = prepare_model(model, INPUTS, use_half=False), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved_bytes.append(tensor.nbytes), id
    ):
        prepared(INPUTS.clone().requires_grad_())
    assert 8 * sum(saved_bytes) == 2 * 4 * INPUTS[:, 0].numel()


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(
    "create_view",
    [
        lambda features: features,
        lambda features: features.mT,
        lambda features: features[:, :, 1::3, :5],
        lambda features: features[:, :0],
        lambda features: features[0, 0, 0, 0],
    ],
)
def test_packed_relu_is_exact_in_any_layout(create_view, inplace):
    inputs = (INPUTS - 0.5).to(memory_format=torch.channels_last).requires_grad_()
    actual, expected = (
        torch.autograd.grad(relu(create_view(inputs.clone())).exp().sum(), inputs)[0]
        for relu in (PackedReLU(inplace), nn.ReLU(inplace))
    )
    assert torch.equal(actual, expected)


@pytest.mark.parametrize(
    "pooling",
    [
        nn.MaxPool2d(3, 2, 1),
        nn.MaxPool2d(2, dilation=2, ceil_mode=True),
        nn.AvgPool2d(3, 2, 1, count_include_pad=False),
    ],
)
def test_memory_efficient_pool_is_exact_and_releases_input(pooling):
    prepared = prepare_verified_model(build_classifier(nn.Conv2d(3, 4, 1), pooling))
    features = INPUTS.clone().requires_grad_() * 2
    output, input_storage = prepared.module[1](features), StorageWeakRef(features.untyped_storage())
    del features
    assert output.requires_grad
    assert input_storage.expired()


def test_memory_efficient_pool_keeps_base_class_and_hooks():
    pooling = nn.MaxPool2d(2)
    pooling.register_forward_pre_hook(lambda _, inputs: inputs[0] ** 2)
    prepared = prepare_verified_model(build_classifier(nn.Conv2d(3, 4, 1), pooling))
    assert prepared.is_optimized
    assert isinstance(prepared.module[1], nn.MaxPool2d)
