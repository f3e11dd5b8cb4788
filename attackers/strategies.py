"""Strategies: how the surrogates of one step are combined into an update direction."""

from dataclasses import dataclass, field
from functools import partial
from itertools import combinations
from typing import Annotated, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from sea_eval.attackers.losses import compute_cross_entropy
from sea_eval.attackers.options import Count, NonNegativeFloat, Range
from sea_eval.attackers.run import MIN_DENOMINATOR, Run, normalize_gradient


@dataclass
class Strategy:
    """Base class of ensemble strategies. Subclasses override `fuse` or `direction`.

    A subclass's dataclass fields are its settings. Each batch gets a new instance.

    Attributes:
        has_inner_steps: Whether it computes gradients at several inputs within one step.
        excluded_losses: Names of the losses that are undefined for this strategy.
    """

    has_inner_steps: ClassVar[bool] = False
    excluded_losses: ClassVar[tuple[str, ...]] = ()

    def direction(self, run: Run) -> Tensor:
        """Compute this step's ascent direction.

        Args:
            run: The state of the batch.

        Returns:
            A tensor shaped like `run.images`, which is then smoothed, normalized and added to the
            momentum.
        """
        return self.compute_fused_gradient(run, run.images)

    def fuse(self, run: Run, logits: Tensor) -> Tensor:
        """Combine the surrogates' outputs into one loss per image.

        Args:
            run: The state of the batch.
            logits: Shape (models, N, classes).

        Returns:
            The loss to maximize, shape (N,).
        """
        return run.loss(logits.mean(0))

    def initialize_images(self, run: Run) -> Tensor:
        """Return the images from which the first step starts, shaped like `run.clean`."""
        return run.clean

    def compute_update(self, run: Run) -> Tensor:
        """Return the smoothed `direction`, which the loop normalizes and adds to the momentum."""
        return run.smooth_gradient(self.direction(run))

    def get_default_step_size(self, epsilon: int, steps: int) -> float:
        """Return the step size, in 8-bit levels, for settings that specify none."""
        return epsilon / steps

    def compute_fused_gradient(self, run: Run, points: Tensor) -> Tensor:
        """Return the gradient of `fuse` at `points`, with the techniques applied."""
        return run.gradient(
            lambda inputs: run.fused(self.fuse(run, run.all_logits(inputs))), points
        )

    def compute_model_gradient(self, run: Run, model_index: int, points: Tensor) -> Tensor:
        """Return the gradient of one surrogate's loss at `points`, with the techniques applied."""
        return run.gradient(lambda inputs: run.loss(run.logits(model_index, inputs)), points)


class MeanLogit(Strategy):
    """The loss of the mean logits, as in the paper."""


class MeanLoss(Strategy):
    """The mean of the surrogates' losses."""

    def fuse(self, run: Run, logits: Tensor) -> Tensor:
        return torch.stack([run.loss(model_logits) for model_logits in logits]).mean(0)


class MeanProbability(Strategy):
    """The loss of the mean probabilities."""

    excluded_losses = ("logit",)

    def fuse(self, run: Run, logits: Tensor) -> Tensor:
        return run.loss(logits.log_softmax(2).logsumexp(0))


@dataclass
class Svre(Strategy):
    """SVRE: variance-reduced inner steps on single surrogates."""

    has_inner_steps = True

    rounds: Count = 4  # inner steps per surrogate

    def direction(self, run: Run) -> Tensor:
        initial_call_count = run.draws.call_count
        fused_gradient = self.compute_fused_gradient(run, run.images)
        is_stochastic = run.draws.call_count > initial_call_count
        compute_initial_gradient = partial(self.compute_model_gradient, run, points=run.images)
        # If no technique is stochastic, each surrogate's initial gradient is computed only once.
        cache = {
            index: compute_initial_gradient(index) for index in run.models if not is_stochastic
        }
        inputs, inner_momentum = run.images, torch.zeros_like(fused_gradient)
        for index in run.rng.choice(list(run.models), self.rounds * len(run.models)).tolist():
            gradient = self.compute_model_gradient(run, index, inputs)
            initial_gradient = compute_initial_gradient(index) if is_stochastic else cache[index]
            corrected = run.smooth_gradient(gradient - initial_gradient + fused_gradient)
            inner_momentum = run.settings.momentum * inner_momentum + normalize_gradient(corrected)
            inputs = run.project(inputs + run.step_size * inner_momentum.sign())
        return inner_momentum


@dataclass
class AdaEa(Strategy):
    """AdaEA: weights surrogates by transferability, and masks pixels where gradients disagree."""

    beta: NonNegativeFloat = 10.0  # inverse temperature of the weights' softmax
    threshold: Annotated[float, Range(-1, 1)] = -0.3  # minimum mean cosine of an unmasked pixel
    start_noise: NonNegativeFloat = 0.001  # standard deviation, on the [0, 1] scale

    def initialize_images(self, run: Run) -> Tensor:
        return run.clean + self.start_noise * run.draws.normal("adaea", run.clean)

    def direction(self, run: Run) -> Tensor:
        if len(run.models) == 1:
            return super().direction(run)
        return run.apply_techniques(partial(self._compute_weighted_gradient, run), run.images)

    def _compute_weighted_gradient(self, run: Run, inputs: Tensor) -> Tensor:
        inputs = inputs.detach().requires_grad_()
        logits = [run.logits(index, inputs) for index in run.models]
        gradients = [
            torch.autograd.grad(run.loss(model_logits).sum(), inputs, retain_graph=True)[0]
            for model_logits in logits
        ]
        weights = self._compute_weights(run, inputs, gradients)
        loss = run.fused(run.loss((weights[:, :, None] * torch.stack(logits)).sum(0)))
        unit_gradients = [F.normalize(normalize_gradient(grad), dim=1) for grad in gradients]
        pairs = combinations(unit_gradients, 2)
        cosines = torch.stack([(first * second).sum(1, keepdim=True) for first, second in pairs])
        return (cosines.mean(0) >= self.threshold) * torch.autograd.grad(loss.sum(), inputs)[0]

    @torch.no_grad()
    def _compute_weights(self, run: Run, inputs: Tensor, gradients: list[Tensor]) -> Tensor:
        """Weight each surrogate by how well its step transfers to the others: shape (models, N)."""
        rows = []
        for gradient in gradients:
            stepped_images = run.project(run.images + run.step_size * gradient.sign())
            all_logits = run.all_logits(stepped_images + (inputs - run.images))
            rows.append(
                torch.stack([compute_cross_entropy(logits, run.classes) for logits in all_logits])
            )
        losses = torch.stack(rows)  # (source of the step, evaluated surrogate, N)
        white_box_losses = losses.diagonal().T[None]
        # A targeted step transfers well when it lowers the loss, so the ratio is inverted.
        numerator, denominator = (
            (white_box_losses, losses) if run.settings.targeted else (losses, white_box_losses)
        )
        off_diagonal = 1 - torch.eye(len(rows), device=losses.device)[:, :, None]
        ratios = off_diagonal * numerator / denominator.clamp_min(MIN_DENOMINATOR)
        return (self.beta * ratios.sum(1)).softmax(0)


@dataclass
class Smer(Strategy):
    """SMER: inner steps on single surrogates, whose logits are scaled by learned weights."""

    has_inner_steps = True

    rounds: Count = 4  # passes over the step's surrogates
    rate: NonNegativeFloat = 0.02  # learning rate of the weights
    weight_decay: NonNegativeFloat = 0.002
    _weights: dict[int, Tensor] = field(default_factory=dict, init=False)  # by pool index

    def direction(self, run: Run) -> Tensor:
        inputs, inner_momentum = run.images, torch.zeros_like(run.images)
        for _ in range(self.rounds):
            for index in run.rng.permutation(list(run.models)).tolist():
                gradient = run.gradient(partial(self._compute_weighted_loss, run, index), inputs)
                self._update_weights(run, inputs)
                inner_momentum = inner_momentum + normalize_gradient(run.smooth_gradient(gradient))
                inputs = run.project(inputs + run.step_size * inner_momentum.sign())
        return inner_momentum

    def _compute_weighted_loss(self, run: Run, model_index: int, inputs: Tensor) -> Tensor:
        return run.loss(self._weights.get(model_index, 1) * run.logits(model_index, inputs))

    def _update_weights(self, run: Run, inputs: Tensor) -> None:
        """Take one gradient step on the weights, for the logarithm of the ensemble loss."""
        with torch.no_grad():
            logits = run.all_logits(inputs)
        initial_weight = torch.ones_like(logits[0, :, :1])
        weights = torch.stack([self._weights.get(index, initial_weight) for index in run.models])
        loss = compute_cross_entropy((weights.requires_grad_() * logits).mean(0), run.classes)
        (gradient,) = torch.autograd.grad(run.fused(run.loss_sign * loss).sum(), weights)
        with torch.no_grad():
            step = gradient / loss.clamp_min(MIN_DENOMINATOR)[:, None] - self.weight_decay * weights
            self._weights.update(zip(run.models, weights + self.rate * step, strict=True))


@dataclass
class Cwa(Strategy):
    """CWA: a reverse step, then one inner step per surrogate, toward their common weakness."""

    has_inner_steps = True

    reverse_step: NonNegativeFloat = 1 / 15  # as a multiple of epsilon
    inner_step: NonNegativeFloat = 250.0  # on the [0, 1] scale
    _inner_momentum: Tensor | float = field(default=0.0, init=False)

    def get_default_step_size(self, epsilon: int, steps: int) -> float:
        return epsilon / min(5, steps)  # epsilon / 5, unless too few steps would reach epsilon

    def compute_update(self, run: Run) -> Tensor:
        return self.direction(run)  # its gradients are already smoothed

    def direction(self, run: Run) -> Tensor:
        ascent = run.smooth_gradient(self.compute_fused_gradient(run, run.images)).sign()
        inputs = run.project(run.images - self.reverse_step * run.epsilon * ascent)
        for index in run.models:
            gradient = run.smooth_gradient(self.compute_model_gradient(run, index, inputs))
            unit_gradient = F.normalize(normalize_gradient(gradient).flatten(1)).view_as(gradient)
            self._inner_momentum = run.settings.momentum * self._inner_momentum + unit_gradient
            inputs = run.project(inputs + self.inner_step * self._inner_momentum)
        return inputs - run.images


STRATEGIES: dict[str, type[Strategy]] = {
    "mean": MeanLogit,
    "loss": MeanLoss,
    "probability": MeanProbability,
    "svre": Svre,
    "adaea": AdaEa,
    "smer": Smer,
    "cwa": Cwa,
}
