import gc
import threading
import weakref

import pytest
import torch
from skimage import data
from torch import nn

from sea_eval.attackers.prepare import PreparedModel, prepare_model
from sea_eval.attackers.runtime import batchnorm_fusion, devices
from sea_eval.attackers.runtime.frozen_layers import FrozenBatchNorm
from sea_eval.attackers.techniques.ghost import analyze_structure
from sea_eval.errors import InputError
from sea_eval.zoo.models import load_model
from sea_eval.zoo.pools import POOLS
from tests.attackers.helpers import (
    ContiguousOnly,
    build_attack,
    build_classifier,
    build_network,
    compute_logits_and_gradient,
    count_layers,
    create_batch,
    create_inputs,
    prepare_verified_model,
    wrap_with_pass_counter,
)

INPUTS = create_inputs()
PHOTOGRAPH = torch.from_numpy(data.chelsea()[40:264, 100:324]).permute(2, 0, 1)[None] / 255


@pytest.mark.parametrize("name", POOLS["small"])
def test_prepare_preserves_gradient_of_pretrained_model(name):
    model = load_model(name)
    prepared = prepare_model(model, PHOTOGRAPH, use_half=False)
    assert prepared.is_optimized
    assert count_layers(prepared, nn.BatchNorm2d) == 0
    logits, gradient = compute_logits_and_gradient(prepared, PHOTOGRAPH)
    expected_logits, expected_gradient = compute_logits_and_gradient(model, PHOTOGRAPH)
    torch.testing.assert_close(logits.float(), expected_logits, rtol=0, atol=1e-3)
    assert (gradient - expected_gradient).norm() < 0.02 * expected_gradient.norm()
    assert (gradient.sign() == expected_gradient.sign()).float().mean() > 0.995
    skip_counts = {"resnet18": 8, "resnet34": 16, "densenet": 0, "efficien": 9, "mobilene": 6}
    assert analyze_structure(prepared, PHOTOGRAPH).skip_count == skip_counts[name[5:13]]


@pytest.mark.skipif(
    not devices.has_fast_half_precision(torch.device("cpu")), reason="the CPU lacks bfloat16"
)
@pytest.mark.parametrize("name", POOLS["small"])
def test_prepare_in_bfloat16_preserves_gradient_direction(name):
    model = load_model(name)
    prepared = prepare_model(model, PHOTOGRAPH, use_half=True)
    assert prepared.use_half
    # In DenseNet, most normalizations precede their convolution and cannot be fused.
    assert count_layers(prepared, FrozenBatchNorm) == (62 if "densenet" in name else 0)
    actual = compute_logits_and_gradient(prepared, PHOTOGRAPH)[1].flatten()
    expected = compute_logits_and_gradient(model, PHOTOGRAPH)[1].flatten()
    assert 0.8 < torch.cosine_similarity(actual, expected, dim=0) < 0.99999


@pytest.mark.parametrize("is_supported", [False, True])
@pytest.mark.parametrize("precision", ["auto", "float32"])
def test_half_precision_requires_device_support_and_setting(monkeypatch, precision, is_supported):
    monkeypatch.setattr(devices, "has_fast_half_precision", lambda device: is_supported)
    observed = []
    attack = build_attack([build_network(0, dtype=torch.float32)], precision=precision, steps=1)
    attack(*create_batch(), observer=lambda run: observed.append(run.models[0].use_half))
    assert observed == [is_supported and precision == "auto"]


def test_prepare_falls_back_if_channels_last_fails():
    model = build_classifier(nn.Conv2d(3, 4, 1), ContiguousOnly())
    assert not prepare_verified_model(model).is_optimized


def test_prepare_accepts_uncopyable_model_only_in_eval_mode():
    model = build_network(0)
    model.lock = threading.Lock()
    with pytest.raises(InputError, match="eval mode"):
        prepare_model(model.train(), INPUTS, use_half=False)
    assert not prepare_verified_model(model.eval()).is_optimized


def test_uncopyable_model_stays_on_full_device(monkeypatch):
    monkeypatch.setattr("sea_eval.attackers.prepare.has_free_memory", lambda device: False)
    model = build_network(0)
    model.lock = threading.Lock()
    assert not prepare_verified_model(model).is_offloaded


def test_prepare_supports_model_that_modifies_input_in_place():
    model = build_network(0)
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].sub_(0.5))
    expected = compute_logits_and_gradient(lambda inputs: model(inputs.clone()), INPUTS, 1e-3)
    prepared = prepare_model(model, INPUTS, use_half=False)
    torch.testing.assert_close(compute_logits_and_gradient(prepared, INPUTS, 1e-3), expected)


def test_prepare_rejects_model_without_gradient():
    model = build_network(0)
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].detach())
    with pytest.raises(InputError, match="has no gradient"):
        prepare_model(model, INPUTS, use_half=False)


def test_prepare_caches_copy_until_weights_change_or_model_is_collected():
    model = build_network(0)
    first = prepare_model(model, INPUTS, use_half=False)
    assert prepare_model(model, INPUTS, use_half=False) is first
    model.load_state_dict(build_network(1).state_dict())
    second = weakref.ref(prepare_verified_model(model))
    assert second() is not first
    del model
    gc.collect()
    assert second() is None


def test_second_attack_reuses_prepared_models():
    pool, pass_counts = wrap_with_pass_counter([build_network(0)])
    build_attack(pool, steps=1)(*create_batch(1))
    pass_counts.clear()
    build_attack(pool, steps=1, epsilon=4)(*create_batch(1))
    assert pass_counts == {"forward": 1, "backward": 1}


@pytest.fixture
def simulated_cuda(monkeypatch):
    """Use float16 and disable the CPU-only layers, as on a CUDA device."""
    monkeypatch.setattr(batchnorm_fusion, "CUSTOM_LAYER_DEVICE_TYPES", ())
    monkeypatch.setitem(devices.HALF_DTYPES, "cpu", torch.float16)


def build_overflowing_network():
    model = build_network(0, dtype=torch.float32)
    model[-1].weight.data *= 1e6
    return model


def test_float16_gradient_does_not_underflow(simulated_cuda):
    model, inputs = build_network(0, True, torch.float32), INPUTS.float()
    prepared = prepare_model(model, inputs, use_half=True)
    assert prepared.use_half
    assert prepared.module[0].weight.dtype == torch.float16
    assert model[0].weight.dtype == torch.float32
    actual = compute_logits_and_gradient(prepared, inputs, 1e-12)[1]
    expected = compute_logits_and_gradient(model, inputs, 1e-12)[1]
    assert (actual - expected).norm() < 0.02 * expected.norm()


def test_prepare_falls_back_to_float32_on_overflow(simulated_cuda):
    prepared = prepare_model(build_overflowing_network(), INPUTS.float(), use_half=True)
    assert (prepared.is_optimized, prepared.use_half) == (True, False)


def test_float32_fallback_reduces_default_batch_size(simulated_cuda, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(devices, "has_fast_half_precision", lambda device: True)
    attack = build_attack([build_overflowing_network()], steps=1)
    assert attack.get_batch_size(224) == 16
    attack(*create_batch(1))
    assert attack.get_batch_size(224) == 8


def test_overflow_during_attack_is_retried_in_float32(simulated_cuda):
    class OverflowsOnBatches(nn.Module):
        def forward(self, features):
            overflows = features.dtype == torch.float16 and len(features) > 1
            return features * torch.inf if overflows else features

    pool = [nn.Sequential(build_network(0, dtype=torch.float32), OverflowsOnBatches())]
    attack = build_attack(pool)
    attack._use_half = True
    crafted = attack(*create_batch())
    assert torch.equal(crafted, build_attack(pool, precision="float32")(*create_batch()))
    assert attack._prepared_pools[True][0].use_half


def test_offloaded_models_are_loaded_only_for_their_steps(monkeypatch):
    def craft_images():
        pool = [build_network(seed, seed % 2) for seed in range(6)]
        return build_attack(pool, per_step=2, techniques=["ghost"])(create_batch()[0])

    expected = craft_images()
    loaded_models, load_on_device, max_loaded_count = (
        weakref.WeakSet(),
        PreparedModel.load_on_device,
        0,
    )

    def record_load(self):
        nonlocal max_loaded_count
        loaded_models.add(loaded := load_on_device(self))
        assert loaded is not self
        max_loaded_count = max(max_loaded_count, len(loaded_models))
        return loaded

    monkeypatch.setattr("sea_eval.attackers.prepare.has_free_memory", lambda device: False)
    monkeypatch.setattr(PreparedModel, "load_on_device", record_load)
    assert torch.equal(craft_images(), expected)
    assert max_loaded_count == 2
