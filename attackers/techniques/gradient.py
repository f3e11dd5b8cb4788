"""Techniques that change where the gradient is evaluated, or how it is accumulated."""

from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from sea_eval.attackers.options import Count, NonNegativeFloat, Share
from sea_eval.attackers.run import Run, TensorFunction, compute_mean_magnitude, normalize_gradient
from sea_eval.attackers.techniques.base import Technique, average_gradients
from sea_eval.errors import InputError


class Fgsm(Technique):
    """FGSM: a single step of size epsilon."""

    order = 0
    implied_settings: ClassVar = {"steps": 1, "momentum": 0.0}


class IterativeFgsm(Technique):
    """I-FGSM: iterative steps without momentum."""

    order = 1
    implied_settings: ClassVar = {"momentum": 0.0}


class Momentum(Technique):
    """MI: iterative steps with momentum, which is enabled by default."""

    order = 2
    requires_momentum = True


class Nesterov(Technique):
    """NI: evaluates the gradient at a look-ahead point along the momentum."""

    order = 10
    requires_momentum = True

    def gradient(self, run: Run, points: Tensor, inner: TensorFunction) -> Tensor:
        return inner(points + run.step_size * run.settings.momentum * run.momentum)


@dataclass
class Midway(Technique):
    """Evaluates the gradient at the clean image plus the scaled momentum, instead of its sign."""

    order = 15

    share: Share = 0.5  # mean absolute perturbation before clipping, as a fraction of epsilon

    def gradient(self, run: Run, points: Tensor, inner: TensorFunction) -> Tensor:
        # Pixels whose gradient has had a consistent sign are perturbed the most.
        inputs = run.momentum * (self.share * run.epsilon / compute_mean_magnitude(run.momentum))
        inputs.clamp_(-run.epsilon, run.epsilon).add_(run.clean)
        # Inner steps and look-aheads keep their offset from the current images.
        return inner(inputs if points is run.images else inputs.add_(points - run.images))

    def finish(self, run: Run, images: Tensor) -> Tensor:
        return run.clean + run.epsilon * run.momentum.sign()


@dataclass
class VarianceTuning(Technique):
    """VT: corrects the gradient by the previous step's variance over a neighborhood."""

    order = 20
    requires_single_gradient = True

    copies: Count = 20
    radius: NonNegativeFloat = 1.5  # as a multiple of epsilon
    _variance: Tensor | float = field(default=0.0, init=False)

    def gradient(self, run: Run, points: Tensor, inner: TensorFunction) -> Tensor:
        gradient = inner(points)
        corrected_gradient = gradient + self._variance
        if run.step + 1 < run.settings.steps:
            radius = self.radius * run.epsilon
            neighborhood_gradient = average_gradients(
                lambda _: inner(points + radius * run.draws.uniform("vt", points)), self.copies
            )
            self._variance = neighborhood_gradient - gradient
        return corrected_gradient


@dataclass
class PenalizedGradientNorm(Technique):
    """PGN: favors flat maxima by mixing two gradients at each of several neighbors."""

    order = 30

    copies: Count = 20
    radius: NonNegativeFloat = 3.0  # as a multiple of epsilon
    balance: Share = 0.5  # the weight of the second gradient

    def gradient(self, run: Run, points: Tensor, inner: TensorFunction) -> Tensor:
        def sample_gradient(index: int) -> Tensor:
            neighbor = points + self.radius * run.epsilon * run.draws.uniform("pgn", points)
            gradient = inner(neighbor)
            descended = neighbor - run.step_size * normalize_gradient(gradient)
            return gradient.lerp(inner(descended), self.balance)

        return average_gradients(sample_gradient, self.copies)


@dataclass
class TranslationInvariance(Technique):
    """TI: blurs the gradient with a Gaussian kernel."""

    order = 70

    size: Count = 7  # the kernel's height and width

    def __post_init__(self) -> None:
        if self.size % 2 == 0:
            raise InputError(f"ti.size must be odd, not {self.size}")

    def smooth(self, run: Run, gradient: Tensor) -> Tensor:
        offsets = torch.linspace(-3, 3, self.size, dtype=gradient.dtype, device=gradient.device)
        kernel_1d = (-(offsets**2) / 2).softmax(0)
        # Treat the batch as the channels of one image: three would underuse a SIMD register.
        planes = gradient.flatten(0, 1)[None]
        kernel = kernel_1d.outer(kernel_1d).expand(planes.shape[1], 1, -1, -1)
        blurred = F.conv2d(planes, kernel, padding=self.size // 2, groups=planes.shape[1])
        return blurred.reshape(gradient.shape)
