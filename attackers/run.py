"""The attack loop, and the per-batch state that its components read.

Components import this module, so it refers to them and to the settings through protocols.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from sea_eval.attackers.prepare import PreparedModel
from sea_eval.attackers.rng import PerImageRng, derive_seed
from sea_eval.errors import InputError

TensorFunction = Callable[[Tensor], Tensor]
# Yields each step's models as pool indices, and is sent that step's loss, shape (N,).
Schedule = Generator[list[int], Tensor, None]

MIN_DENOMINATOR = 1e-12


@dataclass(frozen=True, match_args=False)  # declares the protocol's members read-only
class LoopSettings(Protocol):
    """The fields of `ResolvedSettings` that the loop and the built-in components read."""

    per_step: int
    selection: str
    targeted: bool
    epsilon: int
    steps: int
    step_size: float
    momentum: float
    seed: int


class SelectionHooks(Protocol):
    """What the loop calls on a `Selection`."""

    def schedule(self, pool: int, per_step: int, rng: np.random.Generator, group: int) -> Schedule:
        """See `Selection.schedule`."""


class StrategyHooks(Protocol):
    """What the loop calls on a `Strategy`."""

    def initialize_images(self, run: "Run") -> Tensor:
        """See `Strategy.initialize_images`."""

    def compute_update(self, run: "Run") -> Tensor:
        """See `Strategy.compute_update`."""


class TechniqueHooks(Protocol):
    """What the loop calls on a `Technique`."""

    def gradient(self, run: "Run", points: Tensor, inner: TensorFunction) -> Tensor:
        """See `Technique.gradient`."""

    def model(self, run: "Run", model: PreparedModel) -> PreparedModel:
        """See `Technique.model`."""

    def forward(
        self, run: "Run", model: PreparedModel, points: Tensor, inner: TensorFunction
    ) -> Tensor:
        """See `Technique.forward`."""

    def smooth(self, run: "Run", gradient: Tensor) -> Tensor:
        """See `Technique.smooth`."""

    def finish(self, run: "Run", images: Tensor) -> Tensor:
        """See `Technique.finish`."""


class Run:
    """The attack on one batch of N images. Technique and strategy hooks receive it as `run`.

    Args:
        settings: The attack's `ResolvedSettings`.
        components: Its selection, strategy, techniques and loss, not shared with another batch.
        pool: All prepared surrogates.
        clean: The unperturbed images in [0, 1], shape (N, 3, H, W).
        classes: Labels, or the target classes of a targeted attack, shape (N,).
        image_keys: Each image's content hash, which seeds its random numbers.

    Attributes:
        images: The current adversarial images, shaped like `clean`.
        momentum: The accumulated normalized gradients, shaped like `clean`.
        epsilon: The perturbation bound on the [0, 1] scale; `settings.epsilon` is in 8-bit levels.
        step_size: The step size on the [0, 1] scale.
        loss_sign: 1 for an untargeted attack, -1 for a targeted one.
        step: The index of the current step, from 0.
        models: The current step's surrogates, by pool index.
        draws: The current step's per-image random numbers.
        rng: The current step's random numbers that all images share.
    """

    step: int
    draws: PerImageRng
    rng: np.random.Generator

    def __init__(
        self,
        settings: LoopSettings,
        components: tuple[
            SelectionHooks,
            StrategyHooks,
            Sequence[TechniqueHooks],
            Callable[[Tensor, Tensor], Tensor],
        ],
        pool: Sequence[PreparedModel],
        clean: Tensor,
        classes: Tensor,
        image_keys: Sequence[int],
    ) -> None:
        self.settings = settings
        self.epsilon = settings.epsilon / 255
        self.step_size = settings.step_size / 255
        self.loss_sign = -1 if settings.targeted else 1
        self.classes = classes
        self.clean = self.images = clean
        self.momentum = torch.zeros_like(clean)
        self.image_keys = image_keys
        self.models: dict[int, PreparedModel] = {}
        self._selection, self._strategy, self._techniques, self._loss_function = components
        self._pool = pool
        self._lower_bound = (clean - self.epsilon).clamp_min(0)
        self._upper_bound = (clean + self.epsilon).clamp_max(1)
        self._fused_loss: Tensor | None = None

    def iterate_steps(
        self, group: int, observer: Callable[["Run"], None] | None = None
    ) -> Iterator[int]:
        """Run the attack loop. Once the iterator is exhausted, `images` holds the result.

        Args:
            group: The index of the model schedule that this batch follows.
            observer: Called with this run at the start of every step.

        Yields:
            The number of completed steps.

        Raises:
            InputError: The selection yields invalid pool indices.
        """
        settings = self.settings
        rng = np.random.default_rng(derive_seed(settings.seed, "selection"))
        schedule = self._selection.schedule(len(self._pool), settings.per_step, rng, group)
        for self.step in range(settings.steps):
            self._begin_step(schedule.send(self._get_step_loss()) if self.step else next(schedule))
            if self.step == 0:
                self.images = self._strategy.initialize_images(self)
            if observer:
                observer(self)
            update = normalize_gradient(self._strategy.compute_update(self))
            self.momentum = update.add(self.momentum, alpha=settings.momentum)
            self.images = self.project(self.images.add(self.momentum.sign(), alpha=self.step_size))
            yield self.step + 1
        for technique in self._techniques:
            self.images = self.project(technique.finish(self, self.images))

    def project(self, points: Tensor) -> Tensor:
        """Clamp `points`, shape (N, 3, H, W), to [0, 1] and to within `epsilon` of `clean`."""
        return points.clamp(self._lower_bound, self._upper_bound)

    def logits(self, model: int, points: Tensor) -> Tensor:
        """Run one surrogate through the techniques' `model` and `forward` hooks.

        Args:
            model: A pool index that is a key of `models`.
            points: Model inputs, shape (N, 3, H, W).

        Returns:
            Logits of shape (N, classes).
        """
        prepared_model = self.models[model]
        for technique in self._techniques:
            prepared_model = technique.model(self, prepared_model)
        forward: TensorFunction = prepared_model
        for technique in self._techniques:
            forward = partial(technique.forward, self, prepared_model, inner=forward)
        return forward(points)

    def all_logits(self, points: Tensor) -> Tensor:
        """Return the logits of this step's surrogates for `points`, shape (models, N, classes)."""
        return torch.stack([self.logits(model_index, points) for model_index in self.models])

    def loss(self, logits: Tensor) -> Tensor:
        """Return the loss to maximize, shape (N,), for `logits` of shape (N, classes)."""
        return self.loss_sign * self._loss_function(logits, self.classes)

    def fused(self, loss: Tensor) -> Tensor:
        """Record `loss` as this step's ensemble loss, which is sent to the selection.

        Only the first call in a step is recorded. Without a call, the loop runs an additional
        forward pass of each surrogate to compute the loss.

        Args:
            loss: The joint loss of this step's surrogates, shape (N,).

        Returns:
            `loss`, unchanged.
        """
        if self._fused_loss is None:
            self._fused_loss = loss.detach()
        return loss

    def gradient(self, objective: TensorFunction, points: Tensor) -> Tensor:
        """Differentiate `objective` through the techniques' `gradient` hooks.

        Args:
            objective: Maps inputs of shape (N, 3, H, W) to one value per image.
            points: The inputs at which to differentiate.

        Returns:
            The gradient, shaped like `points`.
        """
        return self.apply_techniques(partial(compute_gradient, objective), points)

    def apply_techniques(self, gradient_function: TensorFunction, points: Tensor) -> Tensor:
        """Call `gradient_function` on `points`, wrapped in the techniques' `gradient` hooks."""
        for technique in reversed(self._techniques):
            gradient_function = partial(technique.gradient, self, inner=gradient_function)
        return gradient_function(points)

    def smooth_gradient(self, gradient: Tensor) -> Tensor:
        """Apply the techniques' `smooth` hooks to `gradient`, shape (N, 3, H, W)."""
        for technique in self._techniques:
            gradient = technique.smooth(self, gradient)
        return gradient

    def _begin_step(self, indices: Sequence[int]) -> None:
        """Load the surrogates at the pool `indices`, and reseed the step's random numbers."""
        per_step, pool_size = self.settings.per_step, len(self._pool)
        if not len(indices) == len(set(indices) & set(range(pool_size))) == per_step:
            raise InputError(
                f"selection {self.settings.selection!r} must yield {per_step} distinct pool"
                f" indices from 0 to {pool_size - 1}; got {indices}"
            )
        # Release the previous step's offloaded models before loading others onto the device.
        self.models = {index: self.models[index] for index in indices if index in self.models}
        self.models = {
            index: self.models.get(index) or self._pool[index].load_on_device() for index in indices
        }
        self.draws = PerImageRng(self.settings.seed, self.image_keys, self.step)
        self.rng = np.random.default_rng(derive_seed(self.settings.seed, "strategy", self.step))
        self._fused_loss = None

    def _get_step_loss(self) -> Tensor:
        """Return the loss recorded by `fused`, or else compute the loss of the mean logits."""
        if self._fused_loss is not None:
            return self._fused_loss
        with torch.no_grad():
            return self.loss(self.all_logits(self.images).mean(0))


def normalize_gradient(gradient: Tensor) -> Tensor:
    """Divide each image's gradient by its mean absolute value. A zero gradient stays zero."""
    return gradient / compute_mean_magnitude(gradient)


def compute_mean_magnitude(gradient: Tensor) -> Tensor:
    """Return each image's mean absolute value, shape (N, 1, 1, 1), clamped above zero."""
    return gradient.abs().mean((1, 2, 3), keepdim=True).clamp_min(MIN_DENOMINATOR)


def compute_gradient(objective: TensorFunction, inputs: Tensor) -> Tensor:
    """Return the gradient at `inputs` of `objective`, which returns one value per image."""
    inputs = inputs.detach().requires_grad_()
    return torch.autograd.grad(objective(inputs).sum(), inputs)[0]
