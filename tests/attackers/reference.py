"""A reference implementation of the attack loop, for one image on unprepared float64 models.

Tests transcribe each method's formula as a function from a `ReferenceAttack` to a direction. The
reference shares only its random numbers with the attack under test.
"""

import numpy as np
import scipy.signal
import torch
from torch.nn import functional as F

from sea_eval.attackers.rng import PerImageRng, compute_image_key, derive_seed
from tests.attackers.helpers import POOL, build_attack, create_batch

STEPS, PER_STEP, EPSILON, SEED = 6, 3, 16 / 255, 7
STEP_SIZE = EPSILON / STEPS
IMAGES, LABELS = create_batch(2)


def normalize_gradient(gradient):
    return gradient / max(gradient.abs().mean(), 1e-12)


def compute_gradient(loss_function, inputs):
    inputs = inputs.detach().requires_grad_()
    return torch.autograd.grad(loss_function(inputs), inputs)[0]


def blur_gradient(gradient, size=7):
    offsets = np.linspace(-3, 3, size)
    kernel = np.exp(-(offsets[:, None] ** 2 + offsets[None] ** 2) / 2)
    planes = [
        scipy.signal.convolve2d(plane, kernel / kernel.sum(), "same") for plane in gradient[0]
    ]
    return torch.from_numpy(np.stack(planes))[None]


class ReferenceAttack:
    """The paper's Algorithm 1 on the image `IMAGES[index]`."""

    def __init__(self, index, use_blur=False):
        self.clean = IMAGES[index : index + 1].double() / 255
        self.label = LABELS[index : index + 1]
        self.image_key = compute_image_key(IMAGES[index])
        self.smooth_gradient = blur_gradient if use_blur else lambda gradient: gradient
        self.variance = self.inner_momentum = 0
        self.model_weights = [1.0] * len(POOL)

    def project_inputs(self, inputs):
        return torch.max(torch.min(inputs, self.clean + EPSILON), self.clean - EPSILON).clamp(0, 1)

    def compute_loss(self, logits):
        return F.cross_entropy(logits, self.label)

    def compute_mean_logits(self, inputs):
        return sum(POOL[index](inputs) for index in self.subset) / PER_STEP

    def compute_fused_loss(self, inputs):
        return self.compute_loss(self.compute_mean_logits(inputs))

    def compute_fused_gradient(self, inputs):
        return compute_gradient(self.compute_fused_loss, inputs)

    def compute_model_gradient(self, index, inputs):
        return compute_gradient(lambda x: self.compute_loss(POOL[index](x)), inputs)

    def compute_ensemble_gradient(self, run_model):
        """Return the gradient of the loss of the mean of `run_model(index, inputs)`."""
        return compute_gradient(
            lambda x: self.compute_loss(sum(run_model(i, x) for i in self.subset) / PER_STEP),
            self.image,
        )

    def craft_image(self, compute_direction, decay=1.0, steps=STEPS, step_size=STEP_SIZE):
        selection_rng = np.random.default_rng(derive_seed(SEED, "selection"))
        self.image, self.momentum = self.clean, torch.zeros_like(self.clean)
        for self.step in range(steps):
            self.subset = selection_rng.permutation(len(POOL))[:PER_STEP].tolist()
            self.draws = PerImageRng(SEED, [self.image_key], self.step)
            self.rng = np.random.default_rng(derive_seed(SEED, "strategy", self.step))
            self.momentum = decay * self.momentum + normalize_gradient(compute_direction(self))
            self.image = self.project_inputs(self.image + step_size * self.momentum.sign())
        return (self.image * 255).round().to(torch.uint8)


def compute_mi_direction(state):
    return state.smooth_gradient(state.compute_fused_gradient(state.image))


def apply_diverse_inputs(state, inputs):
    sample, zoom, vertical_shift, horizontal_shift = state.draws.numbers("di", 4)[0]
    if sample >= 0.5:
        return inputs
    height, width = 20 + int(zoom * 2), 24 + int(zoom * 2)
    top, left = int(vertical_shift * (22 - height)), int(horizontal_shift * (26 - width))
    padded = inputs.new_zeros(1, 3, 22, 26)
    resized = F.interpolate(inputs, (height, width), mode="bilinear")
    padded[..., top : top + height, left : left + width] = resized
    return F.interpolate(padded, (20, 24), mode="bilinear")


def compute_di_direction(state):
    return state.smooth_gradient(
        compute_gradient(
            lambda x: state.compute_fused_loss(apply_diverse_inputs(state, x)), state.image
        )
    )


def assert_matches_reference(settings, compute_direction, use_blur=False, targets=None, **options):
    """Assert that the attack and `craft_image(compute_direction, **options)` give equal pixels."""
    attack = build_attack(**{"per_step": PER_STEP, "steps": STEPS, "seed": SEED, **settings})
    references = [ReferenceAttack(index, use_blur) for index in range(len(IMAGES))]
    expected = torch.cat([state.craft_image(compute_direction, **options) for state in references])
    assert not torch.equal(expected, IMAGES)
    assert torch.equal(attack(IMAGES, None if targets is not None else LABELS, targets), expected)
