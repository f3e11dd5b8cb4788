"""Small nonlinear models and random images, in float64 so that `sign` does not amplify rounding."""

from collections import Counter

import torch
from torch import nn

from sea_eval.attackers.attack import Attack
from sea_eval.attackers.prepare import prepare_model
from sea_eval.attackers.settings import AttackSettings

CLASS_COUNT = 5


class ResidualBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.branch = nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width))

    def forward(self, features):
        output = self.branch(features)
        output += features
        return output.tanh()


class ContiguousOnly(nn.Module):
    """An identity layer that raises on channels-last input, so that optimization fails."""

    def forward(self, features):
        return features.view(len(features), -1).view(features.shape)


def build_network(seed, residual=False, dtype=torch.float64):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = nn.Sequential(
            nn.Conv2d(3, 6, 3, padding=1),
            nn.BatchNorm2d(6),
            ResidualBlock(6) if residual else nn.Tanh(),
            nn.AdaptiveAvgPool2d(3),
            nn.Flatten(),
            nn.Linear(54, CLASS_COUNT),
        )
        randomize_batch_norms(model)
        model[0].weight.data *= 4
        model[-1].weight.data *= 3
    return model.to(dtype).eval()


def build_classifier(*layers, width=4):
    """Append a three-class head to `layers`, whose output has `width` channels."""
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * width, 3))
    randomize_batch_norms(model)
    return model.double().eval()


def randomize_batch_norms(model):
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for tensor in (layer.running_mean, layer.bias.data):
                tensor.normal_(0, 0.2)
            for tensor in (layer.running_var, layer.weight.data):
                tensor.uniform_(0.5, 1.5)


POOL = [build_network(seed, residual=seed % 2) for seed in range(5)]


def create_batch(count=3, height=20, width=24, seed=0):
    """Return random uint8 images and their random labels."""
    generator = torch.Generator().manual_seed(seed)
    images = torch.randint(256, (count, 3, height, width), generator=generator, dtype=torch.uint8)
    return images, torch.randint(CLASS_COUNT, (count,), generator=generator)


def create_inputs(count=3, height=20, width=24):
    """Return the images of `create_batch` in float64, scaled to [0, 1]."""
    return create_batch(count, height, width)[0].double() / 255


def build_attack(pool=POOL, batch_size=None, **settings):
    return Attack(pool, AttackSettings(**settings), device="cpu", batch_size=batch_size)


def compute_linf_distance(first, second):
    return int((first.int() - second.int()).abs().max())


def compute_logits_and_gradient(model, inputs, loss_scale=1.0):
    inputs = inputs.clone().requires_grad_()
    logits = model(inputs)
    return logits, torch.autograd.grad(loss_scale * logits.log_softmax(1)[:, 1].sum(), inputs)[0]


def prepare_verified_model(model, inputs=None):
    """Prepare `model`, and assert that the copy has the same logits and gradient on `inputs`."""
    inputs = create_inputs() if inputs is None else inputs
    prepared = prepare_model(model, create_inputs(), use_half=False)
    torch.testing.assert_close(
        compute_logits_and_gradient(prepared, inputs), compute_logits_and_gradient(model, inputs)
    )
    return prepared


def count_layers(prepared, layer_type):
    return sum(isinstance(layer, layer_type) for layer in prepared.module.modules())


def wrap_with_pass_counter(pool):
    """Return the wrapped `pool`, and a counter of its per-image forward and backward passes."""
    pass_counts = Counter()

    class CountingModel(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, images):
            logits = self.model(images)
            pass_counts["forward"] += len(images)
            if logits.requires_grad:
                logits.register_hook(lambda gradient: pass_counts.update(backward=len(gradient)))
            return logits

    return [CountingModel(model) for model in pool], pass_counts
