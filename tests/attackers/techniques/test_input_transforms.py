import numpy as np
import pytest
import scipy.fft
import timm
import torch

from sea_eval.zoo.classes import ClassList
from sea_eval.zoo.classifier import Classifier
from tests.attackers.helpers import CLASS_COUNT, POOL, build_attack, build_network, create_batch
from tests.attackers.reference import (
    EPSILON,
    STEP_SIZE,
    apply_diverse_inputs,
    assert_matches_reference,
    blur_gradient,
    compute_di_direction,
    compute_gradient,
)

CLASSES = ClassList(tuple("abcde"))


def compute_si_direction(state):
    gradients = [
        compute_gradient(lambda x, i=i: state.compute_fused_loss(x / 2**i), state.image)
        for i in range(5)
    ]
    return sum(gradients) / 5


def compute_ssa_direction(state):
    total = 0
    for _ in range(20):
        noisy = state.image + EPSILON * state.draws.normal("ssa noise", state.clean)
        mask = 1 + 0.5 * state.draws.uniform("ssa mask", state.clean)
        spectrum = mask.numpy() * scipy.fft.dctn(noisy.numpy(), axes=(2, 3))
        inputs = torch.from_numpy(scipy.fft.idctn(spectrum, axes=(2, 3)))
        total = total + state.compute_fused_gradient(inputs)
    return total / 20


def build_zoom_matrix(size, zoom, shift):
    """Return the matrix that stretches one axis by up to 15% and translates it."""
    length = size * (1 + 0.15 * zoom)
    start = np.interp(shift, [0, 1], [0.025 * size, 0.975 * size - length])
    source = (np.arange(size) + 0.5 - start) * size / length
    weights = [np.interp(source, np.arange(size) + 0.5, unit) for unit in np.eye(size)]
    return torch.from_numpy(np.stack(weights) * ((source > 0) & (source < size))).T


def compute_view_direction(state):
    def run_model(index, inputs):
        samples = state.draws.numbers("view", 4)[0]
        rows, columns = build_zoom_matrix(20, *samples[:2]), build_zoom_matrix(24, *samples[2:])
        return POOL[index](rows @ inputs @ columns.T)

    return state.compute_ensemble_gradient(run_model)


def compute_ni_si_di_ti_direction(state):
    look_ahead = state.image + STEP_SIZE * state.momentum
    gradients = [
        compute_gradient(
            lambda x, i=i: state.compute_fused_loss(apply_diverse_inputs(state, x / 2**i)),
            look_ahead,
        )
        for i in range(5)
    ]
    return blur_gradient(sum(gradients) / 5)


@pytest.mark.parametrize(
    ("techniques", "compute_direction"),
    [
        (["di"], compute_di_direction),
        (["si"], compute_si_direction),
        (["ssa"], compute_ssa_direction),
        (["view"], compute_view_direction),
        (["ti", "di"], lambda state: blur_gradient(compute_di_direction(state))),
        (["di", "ti", "si", "ni"], compute_ni_si_di_ti_direction),
    ],
)
def test_input_transform_matches_reference(techniques, compute_direction):
    assert_matches_reference({"techniques": techniques}, compute_direction)


def record_input_sizes(network, input_size):
    """Return the input height of each forward pass in three steps of `view`."""
    sizes = []
    network.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].shape[2]))
    model = Classifier("m", network, CLASSES, input_size)
    attack = build_attack([model], steps=3, techniques=["view"])
    attack(*create_batch(1))  # preparation runs additional passes
    sizes.clear()
    attack(*create_batch(1))
    return sizes


@pytest.mark.parametrize(
    ("input_size", "expected"), [(224, [224, 160, 224]), (299, [299, 224, 299]), (64, [64] * 3)]
)
def test_view_reduces_resolution_every_other_step(input_size, expected):
    assert record_input_sizes(build_network(0, dtype=torch.float32), input_size) == expected


def test_view_keeps_resolution_of_fixed_size_model():
    transformer = timm.create_model("vit_tiny_patch16_224", depth=1, num_classes=CLASS_COUNT)
    assert record_input_sizes(transformer, 224) == [224] * 3


def test_view_perturbs_most_pixels_of_large_image():
    images, labels = create_batch(1, 200, 200)
    model = Classifier("m", build_network(0, dtype=torch.float32), CLASSES, 16)
    crafted = build_attack([model], steps=1, techniques=["view"])(images, labels)
    assert (crafted != images).float().mean() > 0.7
